package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"testing"

	"regkeep/integration/cluster"
)

// startFleetByTheManual sets one node up as "See the fleet" says, and returns its cleanup token.
func startFleetByTheManual(t *testing.T) (*fleetSite, *cluster.Daemon, cluster.Token) {
	t.Helper()
	c := cluster.Start(t, cluster.Options{})
	r := newManualReader(t, c, c.Agent, &cluster.Vault{})
	config := r.WriteFile(r.path("/etc/regkeep/regkeep.hcl"), fmt.Sprintf(
		"fleet_prefix = %q\nfleet_ttl = \"10s\"\ntoken_file = %q\ncleanup_token_file = %q\n",
		fleetPrefix, c.WriteFile("token", c.Mint(cluster.RegistrationPolicy(c.Agent.Node)).Secret), c.Path("cleanup")))
	r.follow("on-call.md", "See the fleet")
	tokenOf := func(policy string) cluster.Token {
		var made struct{ SecretID string }
		c.Server().Must(http.MethodPut, "/v1/acl/token", object{"Policies": []object{{"Name": policy}}}, &made)
		return cluster.Token{Secret: c.Secret("the token of "+policy, made.SecretID)}
	}
	cleanup := tokenOf(c.Agent.Node + "-fleet")
	c.WriteFile("cleanup", cleanup.Secret)
	s := &fleetSite{c, t, tokenOf("regkeep-fleet")}
	d := c.Agent.StartDaemon("-config", config)
	s.waitStates("client-1 ok")
	return s, d, cleanup
}

func TestManualFleetSummaryIsTheNodesOwn(t *testing.T) {
	t.Parallel()
	s, d, cleanup := startFleetByTheManual(t)
	key, forged := "/v1/kv/"+fleetPrefix+"/client-1", object{"version": "forged", "well": true, "ready": true}
	if s.Server().As(cleanup.Secret).Do(http.MethodPut, "/v1/kv/"+fleetPrefix+"/client-2", forged, nil) == nil {
		t.Error("a node can write another's summary")
	}
	accessor := d.WaitPass().Current("registration").Accessor

	s.Server().Put(key, forged)
	s.waitStates("client-1 ok", "-accessor", accessor)

	t.Log("another node's session takes the key")
	var session struct{ ID string }
	s.Server().Must(http.MethodPut, "/v1/session/create", object{"Name": "regkeep"}, &session)
	value, _ := json.Marshal(forged)
	s.Server().Put("/v1/txn", []object{
		{"KV": object{"Verb": "delete", "Key": fleetPrefix + "/client-1"}},
		{"KV": object{"Verb": "lock", "Key": fleetPrefix + "/client-1", "Value": value, "Session": session.ID}},
	})
	s.waitStates("client-1 ok", "-accessor", accessor)
}

func TestFleetShowsANodeThatHasLeft(t *testing.T) {
	t.Parallel()
	s := newFleetSite(t, 1)
	_, token := s.startDaemon(s.Agent)
	s.waitStates("client-1 ok")

	s.Agent.Leave()

	cluster.Eventually(t, "the catalog has dropped the node", func() error {
		var nodes []struct{ Node string }
		s.Server().Get("/v1/catalog/nodes", &nodes)
		if len(nodes) != 1 {
			return fmt.Errorf("it has %v", nodes)
		}
		return nil
	})
	if report := s.fleet(); report.Code != 3 || report.states() != "client-1 missing" ||
		report.Nodes[0].Detail != "its Consul agent has left" {
		t.Errorf("got %s", report.Result)
	}
	if report := s.fleet("-accessor", token.Accessor); report.Code != 3 || !slices.Contains(report.Unknown, "client-1") {
		t.Errorf("with -accessor: %s", report.Result)
	}
	isGone := func(flags ...string) error {
		result := s.run(s.reader, append(flags, "-json")...)
		var report fleetReport
		if err := json.Unmarshal([]byte(result.Stdout), &report); err != nil || len(report.Nodes) != 1 {
			return fmt.Errorf("more than the server is listed: %s", result)
		}
		return nil
	}
	if err := isGone("-skip", "client-1"); err != nil {
		t.Error(err)
	}
	s.Server().Put("/v1/agent/force-leave/client-1?prune", nil)
	cluster.Eventually(t, "the node is reaped", func() error { return isGone() })
}
