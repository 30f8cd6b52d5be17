package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestRevokeNowFailsWhileAnEntryHoldsTheToken(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	leaked := l.start(append(l.tokenLogin("web"), "-exclude", "web-2")...)

	result := l.daemon.Run("rotate", "-revoke-now")
	if result.Code != 1 || !strings.Contains(result.Stderr, "web-2") || strings.Contains(result.Stderr, "web-1") || !l.Alive(leaked) {
		t.Fatalf("want exit 1 naming web-2, and the token alive: %s", result)
	}
	if result := l.daemon.Run("rotate", "-force"); result.Code != 2 {
		t.Errorf("-force alone: %s", result)
	}

	result = l.daemon.Run("rotate", "-revoke-now", "-force")
	if result.Code != 0 || !strings.Contains(result.Stdout, "web-2") || l.Alive(leaked) {
		t.Fatalf("want exit 0 naming web-2, and the token dead: %s", result)
	}
	l.daemon.Stop()
	l.daemon.Start()
	wantMentions(t, problemText(l.daemon.WaitProblem("token-cut-off"), "token-cut-off"), leaked.Fingerprint())
	l.Agent.RegisterPassing(l.ReadToken(l.sink), "web-2")
	l.daemon.WaitHealthy()
}

func TestALeaseInUseOutlivesAnyNumberOfRotations(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	inUse := []cluster.Token{l.start(append(l.tokenLogin("web"), "-exclude", "web-*", "-overlap", "1h")...)}
	l.daemon.Rotate()
	unused := l.waitTokenAfter(inUse[0])
	l.daemon.Rotate()

	for last := unused; len(inUse) < 5; {
		last = l.waitTokenAfter(last)
		l.Agent.RegisterPassing(last, fmt.Sprint("web-", 2+len(inUse)))
		inUse = append(inUse, last)
		l.daemon.Rotate()
	}

	l.WaitRevoked(unused) // With so many retiring, its overlap is cut short.
	l.daemon.WaitPass()
	l.daemon.WaitHealthy()
	for i, token := range inUse {
		if !l.Alive(token) {
			t.Errorf("lease %d was revoked under its entry", i+1)
		}
	}
}

func TestTheLeasesOfFormerSourcesAreRevoked(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	cleanup := l.vault.AddRole("cleanup", cluster.CleanupPolicy(l.Agent.Node), time.Hour, time.Hour)
	base := slices.Concat(l.daemon.Flags, l.tokenLogin("web", "cleanup"))
	restart := func(flags ...string) {
		t.Helper()
		l.daemon.Flags = slices.Concat(base, flags)
		l.daemon.Start()
		l.daemon.WaitReady()
	}
	for name, flags := range map[string][]string{"removed": nil, "now a file": {"-cleanup-token-file", l.cleanupFile}} {
		restart("-cleanup-vault-creds", cleanup)
		l.daemon.Stop()

		restart(flags...)

		cluster.Eventually(t, "the lease of the role that is "+name+" is revoked and forgotten", func() error {
			if leases := l.vault.Leases("cleanup"); len(leases) > 0 || strings.Contains(l.ReadFile(l.daemon.StateDir+"/leases.json"), cleanup) {
				return fmt.Errorf("Vault has %d, or the leases file has one", len(leases))
			}
			return nil
		})
		l.daemon.Stop()
	}
}

// deleteRevived waits for the report of a revived token, and follows its remedy.
func (l *lead) deleteRevived(token cluster.Token) {
	l.t.Helper()
	message := problemText(l.daemon.WaitProblem("token-revived"), "token-revived")
	var listed cluster.Token
	l.Server().As(token.Secret).Get("/v1/acl/token/self", &listed)
	if !strings.Contains(message, listed.Accessor) {
		l.t.Fatalf("the problem lacks the accessor %s: %s", listed.Accessor, message)
	}
	_, remedy, _ := strings.Cut(message, "delete it: consul ")
	l.ConsulCommand(strings.Fields(remedy)...)
	if l.Alive(token) {
		l.t.Fatal("the remedy left the token alive")
	}
	l.daemon.WaitStatus("the problem is over", func(s cluster.Status) bool { return problemText(s, "token-revived") == "" })
}

func TestATokenRevivedByASnapshotIsReported(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	login := l.tokenLogin("web")
	first := l.start(login...)
	l.ConsulCommand("snapshot", "save", l.Path("snapshot"))
	l.daemon.Rotate("-revoke-now")
	l.daemon.Rotate("-revoke-now") // The revived one is not the last that was revoked.
	l.daemon.Stop()

	l.ConsulCommand("snapshot", "restore", l.Path("snapshot"))

	if result := l.startBeside("doctor", l.daemon.StateDir, l.vault.URL, login).Result(); result.Code != 3 || !strings.Contains(result.Stdout, first.Fingerprint()) {
		t.Errorf("doctor does not name the token: %s", result)
	}
	l.daemon.Start()
	l.daemon.WaitProblem("token-revived")
	l.daemon.Kill()
	l.daemon.Start()
	l.deleteRevived(first)
}

func TestARevocationCountsTheEntriesThatWaitForAProbe(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	// The first probe after a registration comes at a random time within the interval.
	l.Agent.Register(first, object{"Name": "slow", "Check": object{"TCP": l.Agent.Host + ":18500", "Interval": "1000h", "Status": "passing"}})
	l.daemon.Rotate()

	result := l.daemon.Run("rotate", "-revoke-now")

	if result.Code != 0 {
		t.Errorf("rotate: %s", result)
	}
	wantMentions(t, result.Stdout, "1 more entry moves when Consul has probed again")
}
