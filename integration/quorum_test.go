package integration

import (
	"net/http"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// How soon it is reported is asserted by the unit tests of the package agent.
func TestALostQuorumIsReportedWithItsCause(t *testing.T) {
	t.Parallel()
	t.Run("the agent answers as it can", func(t *testing.T) { loseQuorum(t, func(*cluster.Proxy) {}) })
	// An agent that cannot publish a change holds the lock on its entries. For how long is a matter of chance.
	t.Run("the agent is held up", func(t *testing.T) {
		loseQuorum(t, func(agent *cluster.Proxy) { agent.Delay("/v1/agent/", time.Hour) })
	})
}

func loseQuorum(t *testing.T, affect func(agent *cluster.Proxy)) {
	t.Parallel()
	n := startNode(t, cluster.Options{Servers: 2}, cluster.RegistrationPolicy)
	// The agent is made to use the first server, so that no request of regkeep's is cut with the second.
	n.Servers[1].Stop()
	cluster.Eventually(t, "the agent uses the first server", func() error {
		return n.Agent.Do(http.MethodGet, "/v1/catalog/nodes?stale", nil, nil)
	})
	n.Servers[1].Start()
	n.WaitForLeader()
	n.Agent.WaitSynced()
	n.Agent.RegisterPassing(n.token, "web-1")
	address := n.ClaimHost() + ":9180"
	d := n.startDaemon("-http", address)
	d.WaitHealthy()
	wantPage := func(path string, want int) {
		t.Helper()
		resp, err := http.Get("http://" + address + path)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		if resp.StatusCode != want {
			t.Errorf("%s answered %d, want %d", path, resp.StatusCode, want)
		}
	}

	n.Servers[1].Stop()
	affect(d.Consul)
	changed := time.Now()
	// The agent answers only when it has given up on the servers.
	go func() {
		_ = n.Agent.As(n.token.Secret).Do(http.MethodPut, "/v1/agent/check/fail/"+cluster.CheckID("web-1"), nil, nil)
	}()

	// If the leader was the one to stop, the other server first says only that it cannot reach that one.
	status := d.WaitStatus("regkeep names a cause", func(s cluster.Status) bool {
		return hasProblem(s, "consul-servers", "leader") || hasProblem(s, "consul-agent")
	})
	t.Logf("reported after %s: %v", time.Since(changed).Round(time.Second), status.Problems)
	if status.Code != 3 || status.Ready || hasProblem(status, "consul-agent") {
		t.Errorf("exit code %d, with %v", status.Code, status.Problems)
	}
	wantPage("/readyz", http.StatusServiceUnavailable)
	wantPage("/healthz", http.StatusOK)

	d.Consul.Heal()
	n.Servers[1].Start()
	d.WaitHealthy()
	n.Agent.WaitCheck(cluster.CheckID("web-1"), "critical")
	wantPage("/readyz", http.StatusOK)
}
