package agent

import (
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
	"regkeep/registry"
	"regkeep/tokens/problem"
)

// forNode is the settings of a fleet, on the node of that name.
func forNode(name string) string {
	return `
node_name         = "` + name + `"
vault_creds       = "consul/creds/web-{node}"
token_sink        = "DIR/sink"
agent_slots       = ["agent"]
agent_tokens_file = "DIR/tokens.json"
adopt             = ["*"]
`
}

// startAfresh starts the daemon again, with other settings and none of its state.
func (r *rig) startAfresh(settings string) {
	r.stop()
	r.flags = append(r.flags, "-state-dir", r.path("fresh"))
	r.writeSettings(settings)
	r.start()
	time.Sleep(time.Minute)
}

func (r *rig) wantBothNames() {
	r.t.Helper()
	status := r.daemon.Status()
	if !slices.ContainsFunc(status.Problems, func(p problem.Problem) bool {
		return p.Code == problem.Config && strings.Contains(p.Message, `"other"`) &&
			strings.Contains(p.Message, `"`+cluster.StandInNode+`"`)
	}) {
		r.t.Errorf("no problem has both names: %v", status.Problems)
	}
}

func (r *rig) wantNothingHandedOn() {
	r.t.Helper()
	_, lends := r.daemon.provide(registry.RegistrationRole).Current()
	if files := r.readFile("sink") + r.readFile("tokens.json"); lends || files != "" || r.Slot("agent") != "" {
		r.t.Errorf("the gateway lends: %t; the slot has %q, and the files %q", lends, r.Slot("agent"), files)
	}
}

func TestAnotherNodesTokensAreNotHandedOn(t *testing.T) {
	withRig(t, "# no token", func(r *rig) {
		r.strand("web")
		r.startAfresh(forNode("other"))
		r.wantBothNames()
		r.wantNothingHandedOn()
		r.wantOn("web", "dead")

		r.agentDown.Store(true) // it must be able to start again on what it has
		time.Sleep(time.Minute)
		r.wantNothingHandedOn()
		answer := r.daemon.AwaitAgentTokens(r.within(time.Minute))
		if !answer.Never || !strings.Contains(answer.Waiting, `"other"`) {
			t.Errorf("wait gets %+v", answer)
		}

		r.agentDown.Store(false)
		r.reload(forNode(cluster.StandInNode))
		time.Sleep(2 * time.Minute)
		r.wantWell()
		r.wantOn("web", "lease-2")
		if !strings.Contains(r.readFile("tokens.json"), "lease-2") {
			t.Errorf("the tokens file has %q", r.readFile("tokens.json"))
		}
	})
}

func TestAnAgentThatHidesItsNameGetsNoToken(t *testing.T) {
	withRig(t, "# no token", func(r *rig) {
		r.hidesName.Store(true)
		r.writeFile("consul.json", `{"node_name": "`+cluster.StandInNode+`", "acl": {"enabled": true}}`)
		r.startAfresh(forNode("other"))
		r.wantBothNames()
		r.wantNothingHandedOn()
	})
}

func TestAColdStartGoesByConsulsOwnFiles(t *testing.T) {
	for name, wantToken := range map[string]bool{"other": false, cluster.StandInNode: true} {
		withRig(t, "# no token", func(r *rig) {
			r.agentDown.Store(true)
			r.writeFile("consul.hcl", "acl { enabled = true }\nnode_name = \""+cluster.StandInNode+"\"")
			r.startAfresh(forNode(name))
			if !wantToken {
				r.wantBothNames()
				r.wantNothingHandedOn()
			} else if answer := r.daemon.AwaitAgentTokens(r.within(time.Minute)); answer.Waiting != "" {
				t.Errorf("Consul must wait: %+v", answer)
			}
		})
	}
}

func TestAWrongNameDoesNotEndTheLeasesOfTheRightOne(t *testing.T) {
	withRig(t, forNode(cluster.StandInNode), func(r *rig) {
		time.Sleep(time.Minute)
		r.register("lease-1", "web")
		wantAsBefore := func() {
			t.Helper()
			time.Sleep(45 * time.Minute)
			r.wantBothNames()
			r.wantOn("web", "lease-1")
			if status := r.daemon.Status(); !status.Ready || r.vault.Mints() != 1 {
				t.Errorf("after %d mints, the status is %+v", r.vault.Mints(), status)
			}
		}
		r.reload(forNode("other"))
		wantAsBefore()
		r.stop()
		r.start()
		wantAsBefore()
		if renewals := r.vault.Requests("/v1/sys/leases/renew"); len(renewals) < 2 {
			t.Errorf("the lease was renewed %d times in 90 minutes", len(renewals))
		}
	})
}
