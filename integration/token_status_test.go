package integration

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// shownToken waits until status shows a token in a way that until accepts, and returns that.
func shownToken(d *cluster.Daemon, token cluster.Token, until func(cluster.TokenStatus) bool) cluster.TokenStatus {
	var shown cluster.TokenStatus
	d.WaitStatus("the token is shown", func(s cluster.Status) bool {
		return slices.ContainsFunc(s.Tokens, func(t cluster.TokenStatus) bool {
			shown = t
			return t.Fingerprint == token.Fingerprint() && until(t)
		})
	})
	return shown
}

func TestStatusShowsATokensOwnSourceAndTheEndOfItsLease(t *testing.T) {
	t.Parallel()
	l := newLead(t, 5*time.Second, time.Hour)
	d, fromFile, always := l.daemon, l.Mint(l.policy), func(cluster.TokenStatus) bool { return true }
	fromVault := slices.Concat(d.Flags, l.tokenLogin("web"), []string{"-cleanup-token-file", l.cleanupFile})
	file := l.WriteFile("token", fromFile.Secret)
	d.Flags = []string{"-token-file", file, "-cleanup-token-file", l.cleanupFile}
	d.Start()
	d.WaitHealthy()
	d.Stop()

	l.vault.Seal()
	d.Flags = fromVault
	d.Start()
	if shown := shownToken(d, fromFile, always); !strings.Contains(shown.Source, file) {
		t.Errorf("the file's token is shown with the source %q", shown.Source)
	}

	l.vault.Unseal()
	cluster.Eventually(t, "the sink has a lease", func() error {
		if token := l.ReadToken(l.sink); token.Secret == "" || token.Secret == fromFile.Secret {
			return errors.New("it has none")
		}
		return nil
	})
	l.vault.Seal()
	lease := l.ReadToken(l.sink)
	shownToken(d, lease, func(t cluster.TokenStatus) bool { return time.Since(t.Expires) > time.Second })
	if shown := shownToken(d, lease, always); shown.State != "expired" || !l.Alive(lease) {
		t.Errorf("a lease that has ended, and that a sealed Vault has not revoked, is shown as %q", shown.State)
	}
}

func TestRotateSaysThatItCannotSeeTheEntries(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	d := n.Agent.NewDaemon(n.flags()...)
	d.HideDataDir()
	d.Start()
	d.WaitReady()

	n.WriteFile(n.tokenFile, n.Mint(n.policy).Secret)

	wantMentions(t, d.Run("rotate").Stdout, "1 entry was not moved", "data directory")
}
