package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// defaultToken asks the agent as a caller without a token, whom Consul tells the secret.
func (n *namedNode) defaultToken() cluster.Token {
	var self struct{ SecretID string }
	_ = n.Agent.As("").Do(http.MethodGet, "/v1/acl/token/self", nil, &self) // An empty slot may give an error.
	return cluster.Token{Secret: self.SecretID}
}

func (n *namedNode) waitDefaultOf(name string) cluster.Token {
	n.t.Helper()
	cluster.Eventually(n.t, "the slot default has the "+name+" token", func() error {
		if role := n.roleOf(n.defaultToken()); role != name {
			return fmt.Errorf("it has that of %q", role)
		}
		return nil
	})
	return n.defaultToken()
}

func TestATokenThatWritesGoesInTheDefaultSlotOnlyByName(t *testing.T) {
	t.Parallel()
	n := newNamedNode(t)
	n.reloadAgent(n.Agent.Config + staticService)
	n.useTokensFile()
	n.add("cleanup", time.Hour, "")
	n.add("node", time.Hour, `agent_slots = ["agent"]`)
	n.add("configured", time.Hour, "", "-service", "static")
	n.provision(time.Hour)
	n.blocks[2].keys = `agent_slots = ["default"]`
	n.writeConfig()
	d := n.Agent.StartDaemon("-config", n.config)
	strangerRegisters := func() bool {
		return n.Agent.As("").Do(http.MethodPut, "/v1/agent/service/register", object{"Name": "static", "ID": "x"}, nil) == nil
	}
	const remedy = `default_slot_writer = "configured"`

	d.WaitStatus("the slot default is set or refused", func(s cluster.Status) bool {
		return len(s.Slots) == 2 || len(s.Slots) == 1 && strings.Contains(problemText(s, "token-sink"), remedy)
	})
	if strangerRegisters() || n.roleOf(n.defaultToken()) == "configured" ||
		strings.Contains(n.ReadFile(n.tokensFile()), "default") {
		t.Fatal("a caller without a token has the rights or the secret of the token that writes")
	}

	t.Log("the settings accept that")
	without := n.flat
	n.flat += remedy + "\n"
	n.reload(d)
	public := n.waitDefaultOf("configured")
	d.WaitHealthy()

	t.Log("a node whose slot holds such a token already keeps it alive, and says what to do")
	d.Stop()
	n.flat = without
	n.writeConfig()
	d.Start()
	waitSays(d, "token-sink", remedy, "services_dir")
	d.Rotate("-name", "configured")
	n.reloadAgent(n.Agent.Config)
	n.flap("static")
	if n.defaultToken().Secret != public.Secret || !n.Alive(public) {
		t.Error("the slot has lost its token")
	}

	t.Log("the service moves to a directory, and a token that only reads takes the slot")
	n.WriteFile("services/static.hcl", staticService)
	n.blocks[2].keys = fmt.Sprintf("services_dir = %q", n.Path("services"))
	n.add("dns", time.Hour, `agent_slots = ["default"]`)
	d.Stop()
	n.provision(time.Hour)
	d.Start()
	n.waitDefaultOf("dns")
	d.WaitStatus("the service is declared", func(s cluster.Status) bool { return s.Entry("static").Origin == "declared" })
	n.reloadAgent(strings.Replace(n.Agent.Config, staticService, "", 1))
	d.Rotate("-name", "configured", "-revoke-now")
	n.WaitRevoked(public)
	n.flap("static")
	d.WaitHealthy()
	var seen []object
	n.Agent.As("").Get("/v1/catalog/service/static", &seen)
	if strangerRegisters() || len(seen) != 1 {
		t.Errorf("a caller without a token can register, or sees %d instances", len(seen))
	}
}
