package doctor

import (
	"slices"
	"testing"
)

func TestDoctorWarnsOfARightTooMany(t *testing.T) {
	n := newStandInNode(t, `
token_file = "DIR/web"
token "own" {
  vault_creds = "consul/creds/node-1-agent"
  agent_slots = ["agent"]
}
token "shared" {
  vault_creds = "consul/creds/node-11"
  services    = ["web"]
  policies    = ["more"]
}
`)
	for _, token := range []string{"web", "cleanup", "lease-1"} {
		n.Deny(token, "write", "acl", "operator", "keyring", "key", "session", "event", "query")
		n.Deny(token, "read", "acl")
	}
	n.Deny("cleanup", "write", "service")
	n.Deny("web", "write", "agent")
	n.Deny("lease-1", "write", "service", "agent")

	const tooMany = " token has rights that the settings give it no use for: write on every node"
	report := n.diagnose("warning excess-permission the registration"+tooMany, "warning excess-permission the own"+tooMany)

	found := slices.DeleteFunc(report.Findings, func(f Finding) bool { return f.Check != excessCheck })
	if len(found) != 2 {
		t.Errorf("got %+v", found)
	}
}
