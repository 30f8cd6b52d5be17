package integration

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// stall freezes the Consul server. What it is sent meanwhile, it carries out afterwards.
func stall(t *testing.T, c *cluster.Cluster) (resume func()) {
	t.Helper()
	c.Server().Signal(syscall.SIGSTOP)
	resume = func() { c.Server().Signal(syscall.SIGCONT) }
	t.Cleanup(resume)
	return resume
}

func sentExactly(proxy *cluster.Proxy, path string, want int) func() error {
	return func() error {
		if n := len(proxy.Requests(path)); n != want {
			return fmt.Errorf("%s was asked %d times, want %d", path, n, want)
		}
		return nil
	}
}

func TestAStalledMintLeavesNoTokenWithoutALease(t *testing.T) {
	t.Parallel()
	l := newLead(t, 10*time.Second, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	twoMints := sentExactly(l.vaultProxy, "/v1/consul/creds/", 2)

	resume := stall(t, l.Cluster)
	l.daemon.Run("rotate", "-timeout", "1s")
	l.daemon.WaitProblem("vault")
	l.daemon.Signal(syscall.SIGHUP)
	cluster.Holds(t, time.Second, "a reload sends no second request", twoMints)
	l.daemon.Signal(syscall.SIGTERM)
	cluster.Holds(t, time.Second, "a stop sends none", twoMints)
	resume()
	if code := l.daemon.Wait(); code != 0 {
		t.Fatalf("regkeep exited with %d", code)
	}
	if renewals := l.vaultProxy.Requests("/v1/sys/leases/renew"); len(renewals) < 2 {
		t.Errorf("the lease was renewed %d times during the stall", len(renewals))
	}

	l.daemon.Start()
	l.Agent.WaitAllOn(l.waitTokenAfter(first))
	cluster.Eventually(t, "Consul has only the token of the one lease", func() error {
		if tokens, leases := vaultTokens(l.Cluster), l.vault.Leases("web"); len(tokens) != 1 || len(leases) != 1 {
			return fmt.Errorf("there are the tokens %v and the leases %v", tokens, leases)
		}
		return twoMints()
	})
}

func TestAStalledConsulLoginOutlastsAReload(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, false)
	s.followConsulRecipe()
	d := s.startWithService()
	first := s.sinkToken(d)
	twoLogins := sentExactly(d.Consul, loginPath, 2)

	resume := stall(t, s.Cluster)
	d.Run("rotate", "-timeout", "1s")
	cluster.Eventually(t, "the login is sent", twoLogins)
	d.Signal(syscall.SIGHUP)
	cluster.Holds(t, 3*time.Second, "no other is sent", twoLogins)
	resume()

	s.WaitRevoked(first)
	s.waitLogins(1)
}

// vaultTokens lists the accessors of the Consul tokens that Vault has made.
func vaultTokens(c *cluster.Cluster) (accessors []string) {
	var all []struct{ AccessorID, Description string }
	c.Server().Get("/v1/acl/tokens", &all)
	for _, token := range all {
		if strings.HasPrefix(token.Description, "Vault ") {
			accessors = append(accessors, token.AccessorID)
		}
	}
	return accessors
}
