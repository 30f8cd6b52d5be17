package integration

import (
	"strings"
	"testing"
)

func TestSetupConfinesEachNode(t *testing.T) {
	t.Parallel()
	s := startTwoNodes(t)
	guide := s.guidePlan()
	s.apply(t, guide)
	s.diagnose(t, guide).wantJustEnoughRights(t)
	s.wantConfined(t)

	t.Log("the agent's role is given a policy for every node")
	wide := s.CreatePolicy(`node_prefix "" { policy = "write" }` + "\n" + `service_prefix "" { policy = "read" }`)
	s.vault.Put("/v1/fleet/roles/agent-client-1", object{"consul_policies": wide})
	found := s.diagnose(t, guide)
	found.want(t, "warning", "excess-permission", "the agent token", "use for: write on every node")
	if count := strings.Count(found.Stdout, "excess-permission"); count != 1 {
		t.Errorf("doctor finds %+v", found.Findings)
	}
}
