package integration

import (
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// After a reboot the agent answers before there is a leader, and refuses every token.
func TestLeasesSurviveAnAgentThatIsStillStarting(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	for _, tc := range []struct{ name, agentSays, serversSay string }{
		{"no server yet", "Permission denied", "No known Consul servers"},
		{"a server that has not replayed its log", "ACL not found", "No cluster leader"},
		{"that server's answer is still cached", "ACL not found", ""},
		{"the denial is still cached", "Permission denied", ""},
	} {
		t.Log(tc.name)
		l.daemon.Stop()
		l.daemon.Consul.Answer("/v1/agent/self", http.StatusForbidden, tc.agentSays)
		if tc.serversSay != "" {
			l.daemon.Consul.Answer("/v1/acl/", http.StatusInternalServerError, tc.serversSay)
		}

		l.daemon.Start()
		l.daemon.WaitProblem("consul-agent")
		l.daemon.Consul.Heal()

		if got := l.daemon.WaitHealthy().Current("registration").Fingerprint; got != first.Fingerprint() || l.mints() != 1 {
			t.Errorf("the daemon holds %s after %d mints, want %s after 1", got, l.mints(), first.Fingerprint())
		}
	}
}

func TestReloadDoesNotSkipTheCheckForClonedLeases(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	l.daemon.Stop()
	leases := l.daemon.StateDir + "/leases.json"
	l.WriteFile(leases, strings.ReplaceAll(l.ReadFile(leases), "client-1@dc1", "client-9@dc1"))
	l.daemon.Consul.Cut()

	l.daemon.Start()
	l.daemon.WaitProblem("consul-agent")
	l.daemon.Signal(syscall.SIGHUP)
	cluster.Eventually(t, "the settings are reloaded", func() error {
		if log := l.daemon.Stderr(); !strings.Contains(log, "settings reloaded") {
			return fmt.Errorf("the log is %q", log)
		}
		return nil
	})
	l.daemon.Consul.Heal()

	if l.daemon.WaitReady().Current("registration").Fingerprint == first.Fingerprint() {
		t.Error("the daemon uses the other node's token")
	}
}

func TestCleanupTokenAloneCollectsOrphans(t *testing.T) {
	t.Parallel()
	n := newOrphanNode(t, 1)
	n.Agent.RegisterPassing(n.token, "web-1")
	n.plantOrphan("orphan")

	d := n.Agent.StartDaemon("-cleanup-token-file", n.cleanupFile, "-grace", "100ms")

	n.Agent.WaitServices("web-1")
	d.WaitHealthy()
}

func TestTwoWeakTokensCauseNoBusyLoop(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{}, func(string) string { return `service_prefix "" { policy = "write" }` })
	n.WriteFile(n.cleanupFile, n.Mint(cluster.BlindCleanupPolicy(n.Agent.Node)).Secret)
	n.Agent.RegisterPassing(n.token, "web-1")
	d := n.startDaemon()
	d.WaitProblem("permission")

	cluster.Holds(t, 2*time.Second, "passes are few", func() error {
		if lists := len(d.Consul.Requests("/v1/agent/services")); lists > 40 {
			return fmt.Errorf("it has listed the services %d times", lists)
		}
		return nil
	})
}
