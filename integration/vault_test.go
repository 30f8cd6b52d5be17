package integration

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// shortLease leaves a loaded machine five seconds between rotation and expiry.
const shortLease = 15 * time.Second

// lead is a node where regkeep gets its registration token from the Vault role "web".
type lead struct {
	*node
	vault      *cluster.Vault
	vaultProxy *cluster.Proxy
	daemon     *cluster.Daemon
	sink       string
}

// newLead prepares the daemon, but for its login to Vault.
func newLead(t *testing.T, ttl, maxTTL time.Duration) *lead {
	t.Helper()
	l := &lead{node: newOrphanNode(t, 1)}
	l.vault = l.StartVault()
	l.vaultProxy, l.sink = l.StartProxy(l.vault.URL), l.Path("sink")
	l.daemon = l.Agent.NewDaemon("-vault-addr", l.vaultProxy.URL, "-vault-creds", l.vault.AddRole("web", l.policy, ttl, maxTTL),
		"-token-sink", l.sink, "-overlap", "1s")
	return l
}

func (l *lead) tokenLogin(roles ...string) []string {
	return []string{"-vault-token-file", l.WriteFile("vault-token", l.vault.NewToken(time.Hour, roles...)+"\n")}
}

// start starts the daemon, registers two services under its first token, and returns that.
func (l *lead) start(flags ...string) cluster.Token {
	l.t.Helper()
	if !slices.Contains(flags, "-cleanup-vault-creds") {
		flags = append(flags, "-cleanup-token-file", l.cleanupFile)
	}
	l.daemon.Flags = append(l.daemon.Flags, flags...)
	l.daemon.Start()
	first := l.waitTokenAfter(cluster.Token{})
	l.Agent.RegisterPassing(first, "web-1", "web-2")
	l.daemon.WaitStatus("regkeep has seen the services", func(s cluster.Status) bool { return s.Ready && len(s.Entries) == 2 })
	return first
}

func (l *lead) waitTokenAfter(old cluster.Token) (next cluster.Token) {
	l.t.Helper()
	cluster.Eventually(l.t, "the sink has a new token", func() error {
		next = l.ReadToken(l.sink)
		if next == old {
			return errors.New("it has not changed")
		}
		return nil
	})
	return next
}

// tokensAreSound returns nil if no entry is on a dead token and at most two leases exist.
func (l *lead) tokensAreSound() error {
	for key, file := range l.Agent.Stored() {
		// Read again: the entry may have moved, and its token died, since the first reading.
		if !l.Alive(file.Token) && l.Agent.Stored()[key].Token == file.Token {
			return fmt.Errorf("%s is on the dead token %s", key, file.Token.Fingerprint())
		}
	}
	if leases := l.vault.Leases("web"); len(leases) > 2 {
		return fmt.Errorf("there are %d leases", len(leases))
	}
	return nil
}

// watchRotations fails if the tokens are ever unsound during so many rotations.
func (l *lead) watchRotations(count int) {
	l.t.Helper()
	for range count {
		old := l.ReadToken(l.sink)
		cluster.Eventually(l.t, "a token has been replaced and revoked", func() error {
			if err := l.tokensAreSound(); err != nil {
				l.t.Fatal(err)
			}
			if l.Alive(old) {
				return errors.New("it is alive")
			}
			return l.Agent.AllOn(l.ReadToken(l.sink))
		})
	}
	l.Agent.SetCheck("web-1-ttl", "critical")
	l.Agent.WaitCheck("web-1-ttl", "critical")
}

func (l *lead) mints() int { return len(l.vaultProxy.Requests("/v1/consul/creds/")) }

func TestPromise6TokensDieOnTime(t *testing.T) {
	startEarly(t, watchTokensDie)
}

func watchTokensDie(t *testing.T) {
	l := newLead(t, shortLease, shortLease)
	l.daemon.Env = []string{"VAULT_TOKEN=" + l.vault.NewToken(time.Hour, "web")}
	l.start()

	l.watchRotations(3)

	// Expiry would have killed the tokens as well, only later.
	if revoked := l.vaultProxy.Requests("/v1/sys/leases/revoke"); len(revoked) < 3 {
		t.Errorf("regkeep revoked %d leases in three rotations", len(revoked))
	}
}

func TestRotatesBeforeItsAppRoleLoginEnds(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	roleID, secretID := l.vault.NewAppRole(shortLease, shortLease, "web")
	l.start("-vault-role-id-file", l.WriteFile("role-id", roleID), "-vault-secret-id-file", l.WriteFile("secret-id", secretID))

	l.watchRotations(2)
}

func TestRotateEvery(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	l.start(append(l.tokenLogin("web"), "-rotate-every", "8s")...)

	l.watchRotations(2)
}

func TestRenewsRatherThanRotates(t *testing.T) {
	t.Parallel()
	l := newLead(t, shortLease, time.Hour)
	first := l.start(l.tokenLogin("web")...)

	cluster.Holds(t, shortLease+aWhile, "the first token is in use", func() error {
		return errors.Join(l.Agent.AllOn(first), l.tokensAreSound())
	})
	if l.mints() != 1 {
		t.Errorf("regkeep minted %d tokens", l.mints())
	}
}

func TestRotateCommandWithBothTokensFromVault(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	cleanup := l.vault.AddRole("cleanup", cluster.CleanupPolicy(l.Agent.Node), time.Hour, time.Hour)
	first := l.start(append(l.tokenLogin("web", "cleanup"), "-cleanup-vault-creds", cleanup, "-grace", "1s")...)

	l.daemon.Rotate("-revoke-now")

	if err := l.Agent.AllOn(l.ReadToken(l.sink)); err != nil {
		t.Errorf("rotate returned before the entries had moved: %v", err)
	}
	l.WaitRevoked(first)
	if info, err := os.Stat(l.sink); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the sink is %v (%v), want mode 0600", info, err)
	}
	l.plantOrphan("orphan")
	l.Agent.WaitServices("web-1", "web-2")
}

func TestFailingOnRotateKeepsTheOldTokenAlive(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	gate := l.WriteFile("gate", "")
	first := l.start(append(l.tokenLogin("web"), "-on-rotate", "test -e "+gate)...)
	l.daemon.WaitHealthy()
	if err := os.Remove(gate); err != nil {
		t.Fatal(err)
	}

	l.daemon.Run("rotate", "-timeout", "2s")

	l.waitTokenAfter(first)
	l.daemon.WaitProblem("on-rotate")
	cluster.Holds(t, aWhile, "the old token is alive", func() error {
		if !l.Alive(first) {
			return errors.New("it is dead")
		}
		return nil
	})
	l.WriteFile(gate, "")
	l.WaitRevoked(first)
	l.daemon.WaitHealthy()
}

func TestPromise9StoppingChangesNothing(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	before := takeSnapshot(l.Agent)

	l.daemon.Stop()

	if err := errors.Join(takeSnapshot(l.Agent).sameAs(before), none(l.daemon.Consul.Writes())); err != nil || !l.Alive(first) {
		t.Errorf("token alive: %t; changes: %v", l.Alive(first), err)
	}
}

func TestRestartMintsNothing(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	resume := func() {
		t.Helper()
		l.daemon.Start()
		l.daemon.WaitStatus("regkeep has resumed its token", func(s cluster.Status) bool {
			return s.Ready && s.Current("registration").Fingerprint == first.Fingerprint()
		})
	}

	l.daemon.Stop()
	resume()
	l.daemon.Kill()
	l.vaultProxy.Cut()
	resume()
	l.vaultProxy.Heal()

	cluster.Holds(t, aWhile, "one token was minted", func() error {
		if l.mints() != 1 {
			return fmt.Errorf("regkeep asked for %d", l.mints())
		}
		return l.Agent.AllOn(first)
	})
}

func TestAFailedLoginIsOneProblemForBothTokens(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	l.daemon.Flags = append(l.daemon.Flags, "-cleanup-vault-creds", "consul/creds/cleanup",
		"-vault-role-id-file", l.WriteFile("role-id", cluster.UUID()), "-vault-secret-id-file", l.WriteFile("secret-id", cluster.UUID()))
	l.vaultProxy.Answer("/v1/auth/", http.StatusServiceUnavailable, `{"errors":["Vault is sealed"]}`)

	l.daemon.Start()

	l.daemon.WaitProblem("vault")
	cluster.Holds(t, aWhile, "status and the log have the problem once", func() error {
		status, log := l.daemon.Run("status"), l.daemon.Stderr()
		if strings.Count(unwrapped(status.Stdout), "Vault is sealed") != 1 || strings.Count(log, "Vault is sealed") != 1 {
			return fmt.Errorf("status: %s\nthe log is %q", status, log)
		}
		return nil
	})
}

func TestSurvivesAVaultOutage(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(append(l.tokenLogin("web"), "-rotate-every", "10s")...)

	l.vault.Seal()

	l.daemon.WaitProblem("vault")
	if result := l.daemon.Run("rotate", "-timeout", "2s"); result.Code != 1 {
		t.Errorf("rotate during the outage: %s", result)
	}
	current := l.ReadToken(l.sink)
	l.Agent.WaitAllOn(current)
	l.Agent.SetCheck("web-2-ttl", "critical")
	l.Agent.WaitCheck("web-2-ttl", "critical")

	l.vault.Unseal()

	l.waitTokenAfter(current)
	l.WaitRevoked(first)
	l.daemon.WaitHealthy()
}

func TestSurvivesAnEarlyRevocation(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)

	l.vaultProxy.Cut() // Else the problem would be over before it can be seen.
	l.vault.RevokeLease(l.vault.Leases("web")[0])
	l.Agent.SetCheck("web-1-ttl", "critical")
	l.daemon.WaitProblem("token-dead")
	l.vaultProxy.Heal()

	l.Agent.WaitAllOn(l.waitTokenAfter(first))
	l.Agent.WaitCheck("web-1-ttl", "critical")
	l.daemon.WaitHealthy()
}

// A recent Consul refuses to delete a token twice, so Vault can never end that lease.
func TestForgetsALeaseWhoseTokenWasDeletedInConsul(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)

	var listed cluster.Token
	l.Server().As(first.Secret).Get("/v1/acl/token/self", &listed)
	l.Revoke(listed)
	l.Agent.SetCheck("web-1-ttl", "critical")

	l.Agent.WaitAllOn(l.waitTokenAfter(first))
	l.daemon.WaitStatus("the dead token is forgotten, and nothing is wrong", func(s cluster.Status) bool {
		return len(s.Problems) == 0 && !slices.ContainsFunc(s.Tokens, func(token cluster.TokenStatus) bool { return token.State != "current" })
	})
}
