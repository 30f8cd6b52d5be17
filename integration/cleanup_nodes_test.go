package integration

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestCleanupRemovesOnlyNodesThatAreSurelyDead(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 2)
	dead := s.Clients[1]
	token := s.Mint(cluster.RegistrationPolicy(dead.Node))
	dead.RegisterPassing(token, "web-1")
	s.WriteFile(s.cleanupFile, s.Mint(datacenterCleanupPolicy).Secret)
	nomad := s.StartNomad(cluster.NomadOptions{ConsulAddr: dead.URL, ConsulToken: token.Secret})
	var client object
	nomad.Get("/v1/node/"+nomad.NodeID, &client)
	named := []string{"-dead-nodes", "-node", dead.Node, "-apply"}

	s.cleanup(0, named...).want(nil) // it is alive
	dead.Fail()

	s.cleanup(0, "-all-nodes", "-apply").want(nil)
	s.cleanup(0, "-dead-nodes", "-apply").want(nil).wantUnchecked("name it with -node")
	s.cleanup(0, append(named, "-exclude", "web-*")...).want(nil).wantUnchecked("-exclude")
	s.cleanup(1, append(named, "-max-deletes", "0")...).want(outcomes{dead.Node: "dead-node capped"})
	for member, reason := range map[string]string{
		`"Status":1`:                          "hears from it",
		`"Status":4,"Tags":{"role":"consul"}`: "is a Consul server",
	} {
		s.consul.Answer("/v1/agent/members", http.StatusOK, `[{"Name":"`+dead.Node+`",`+member+`}]`)
		s.cleanup(0, named...).want(nil).wantUnchecked(reason)
	}
	s.consul.Heal()

	// No test can wait an hour, so Nomad's own description of the node is aged.
	nomadProxy := s.StartProxy(nomad.URL)
	s.env = []string{"NOMAD_ADDR=" + nomadProxy.URL}
	lists := func(status string, since time.Duration) {
		client["Status"], client["StatusUpdatedAt"] = status, time.Now().Add(-since).Unix()
		text, err := json.Marshal(client)
		if err != nil {
			t.Fatal(err)
		}
		nomadProxy.Answer("/v1/nodes", http.StatusOK, "["+string(text)+"]")
		nomadProxy.Answer("/v1/node/"+nomad.NodeID, http.StatusOK, string(text))
	}
	lists("ready", 2*time.Hour)
	s.cleanup(0, "-dead-nodes", "-apply").want(nil).wantUnchecked("down for an hour")
	lists("down", 30*time.Minute)
	s.cleanup(0, "-dead-nodes", "-apply").want(nil).wantUnchecked("down for an hour")
	nomadProxy.Answer("", http.StatusInternalServerError, "no leader")
	s.cleanup(1, "-dead-nodes", "-apply").want(nil).wantUnchecked("Nomad answered 500")
	lists("down", 2*time.Hour)
	s.cleanup(3, "-dead-nodes").want(outcomes{dead.Node: "dead-node planned"})
	s.wantNoWrites()

	s.env = nil
	s.text(1, "-dead-nodes", "-node", "worker-*")
	s.cleanup(1, "-dead-nodes", "-node", "client-*", "-apply", "-max-deletes", "0").want(outcomes{dead.Node: "dead-node capped"})
	found := s.cleanup(0, "-dead-nodes", "-node", "CLIENT-*", "-apply").want(outcomes{dead.Node: "dead-node removed"})
	if notes := strings.Join(found.Notes, "\n"); !strings.Contains(notes, "consul force-leave -prune -- "+dead.Node) {
		t.Errorf("without the right to end its membership, the notes are %q", notes)
	}
	removed := found.Orphans[0]
	if len(removed.Services) != 1 || len(removed.Checks) != 2 {
		t.Errorf("the node's rows are given as %v and %v", removed.Services, removed.Checks)
	}
	var nodes []struct{ Node string }
	s.Server().Get("/v1/catalog/nodes", &nodes)
	if len(nodes) != 2 || nodes[0].Node != s.Agent.Node || nodes[1].Node != s.Server().Node {
		t.Errorf("the catalog has nodes %v", nodes)
	}
}

func TestCleanupTakesADeadNodeOutOfGossip(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 2)
	dead := s.Clients[1]
	s.WriteFile(s.cleanupFile, s.Mint(datacenterCleanupPolicy+`operator = "write"`).Secret)
	dead.Fail()
	if found := s.cleanup(0, "-dead-nodes", "-node", "*", "-apply").want(outcomes{dead.Node: "dead-node removed"}); len(found.Notes) > 0 {
		t.Errorf("the notes are %q", found.Notes)
	}
	cluster.Eventually(t, "the server has forgotten the member", func() error {
		var members []object
		s.Server().Get("/v1/agent/members", &members)
		return wantCount("members", len(members), 2)
	})
}
