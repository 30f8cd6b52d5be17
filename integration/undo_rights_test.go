package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

const operatorPolicy = `
service_prefix "" { policy = "write" }
node_prefix "" { policy = "write" }
agent_prefix "" { policy = "read" }
`

func TestUndoReturnsAnEntryOnlyToTheNameThatItWasOn(t *testing.T) {
	t.Parallel()
	// The agent cannot see the catalog's services, so it leaves the rows that it does not hold.
	n := newOrphanNode(t, 1)
	operator, team := n.Mint(operatorPolicy), n.Mint(`service "shop" { policy = "write" }`)
	config := n.WriteFile("regkeep.hcl", fmt.Sprintf(`token "team" { token_file = %q }`, n.WriteFile("team", team.Secret)))
	d := n.startDaemon("-config", config)
	run := func(args ...string) cluster.Result {
		args = append(args, "-consul-addr", n.Agent.URL, "-state-dir", d.StateDir, "-json")
		return n.StartRegkeep([]string{"CONSUL_HTTP_TOKEN=" + operator.Secret}, args...).Result()
	}
	remove := func(id string, token cluster.Token) (undoFile string) {
		n.Agent.Register(token, withCheck(id, "shop"))
		n.Agent.WaitCheck(cluster.CheckID(id), "passing")
		var out struct {
			File string `json:"undo_file"`
		}
		result := run("cleanup", "-force", "-node", n.Agent.Node, "-id", id, "-apply")
		if json.Unmarshal([]byte(result.Stdout), &out) != nil || result.Code != 0 {
			t.Fatalf("regkeep cleanup: %s", result)
		}
		return out.File
	}
	// undo expects an entry on a token, or with the zero token in the catalog alone.
	undo := func(id string, want cluster.Token, flags ...string) {
		t.Helper()
		result, code := run(append([]string{"undo"}, flags...)...), 0
		if want.Secret == "" {
			code = 3
		}
		if result.Code != code {
			t.Errorf("%s: want exit code %d, got %s", id, code, result)
		}
		for _, key := range []string{"service/" + id, "check/" + cluster.CheckID(id)} {
			if got := n.Agent.Stored()[key].Token; got.Secret != want.Secret {
				t.Errorf("%s is on %s, and the operator's token is %s", key, got.Fingerprint(), operator.Fingerprint())
			}
		}
		if err := n.Agent.CheckIs(cluster.CheckID(id), "passing"); err != nil {
			t.Error(err)
		}
	}
	var catalogOnly cluster.Token

	t.Log("a team's service returns to the team's token")
	undo("ours", team, "-from", remove("ours", team))
	undo("also-ours", team, append(n.flags("-config", config), "-from", remove("also-ours", team))...)

	t.Log("one from someone else's token gets none of regkeep's, until the operator names one")
	file := remove("theirs", n.Mint(n.policy))
	undo("theirs", catalogOnly, "-from", file)
	undo("theirs", catalogOnly, "-from", file)
	if result := run("undo", "-from", file, "-to", "cleanup"); result.Code != 1 {
		t.Errorf("-to a token that nothing is registered under: %s", result)
	}
	undo("theirs", team, "-from", file, "-to", "team")

	t.Log("a record that names no token is not guessed at while two names may write the service")
	record := regexp.MustCompile(`,"(token|role)":"\w*"`).ReplaceAllString(n.ReadFile(remove("old", team)), "")
	undo("old", catalogOnly, "-from", n.WriteFile("old.json", record))

	t.Log("without the daemon nothing is registered, and with it the same file finishes the work")
	d.Stop()
	file = remove("later", team)
	undo("later", catalogOnly, "-from", file)
	d.Start()
	d.WaitReady()
	undo("later", team, "-from", file)
}

func TestUndoSucceedsOnlyIfTheEntryIsInTheCatalog(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 1)
	s.Agent.RegisterPassing(s.token, "web-1")
	record := s.WriteFile("saved.json",
		s.text(0, "-force", "-node", s.Agent.Node, "-id", "web-1", "-apply", "-token-file", s.tokenFile, "-json"))
	undo := func(code int, mention string) {
		t.Helper()
		result := s.Regkeep(append([]string{"undo", "-from", record, "-consul-addr", s.consul.URL,
			"-state-dir", s.Path("no state")}, s.flags()...)...)
		if result.Code != code || !strings.Contains(result.Stdout, mention) {
			t.Errorf("want exit code %d and %q, got %s", code, mention, result)
		}
	}

	t.Log("another service has taken the ID of its check")
	s.Agent.Register(s.token, object{"Name": "db", "Check": object{"CheckID": cluster.CheckID("web-1"), "TTL": "1h"}})
	undo(1, "it is not back")
	s.Agent.Deregister("db")
	s.Agent.WaitServices()

	t.Log("a row without metadata or tags comes back as it was")
	empty := regexp.MustCompile(`"(Meta|Tags)":\s*(\{\}|\[\])`)
	s.WriteFile(record, empty.ReplaceAllString(s.ReadFile(record), `"$1": null`))
	undo(3, "catalog")
	s.wantServices("web-1")

	t.Log("the agent holds it, but the catalog does not show it")
	s.Agent.RegisterPassing(s.token, "web-1")
	undo(0, "exists")
	node := fmt.Sprintf(`{"Node": {"Node": %q}, "Services": []}`, s.Agent.Node)
	s.consul.Answer("/v1/catalog/node-services/", http.StatusOK, node)
	undo(1, "has not reached the catalog")
}
