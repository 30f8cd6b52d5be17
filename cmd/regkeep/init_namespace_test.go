package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"regkeep/agent/policy"
)

// rulesIn lists a policy's rules, with those of a namespace in braces.
func rulesIn(body *hclsyntax.Body) string {
	var rules []string
	for _, block := range body.Blocks {
		inside := "{" + rulesIn(block.Body) + "}"
		if policy := block.Body.Attributes["policy"]; policy != nil {
			access, _ := policy.Expr.Value(nil)
			inside = access.AsString()
		}
		rules = append(rules, fmt.Sprintf("%s %q %s", block.Type, block.Labels[0], inside))
	}
	return strings.Join(rules, ", ")
}

func TestPoliciesForANamespaceKeepNodesAndAgentsOutsideIt(t *testing.T) {
	t.Chdir(t.TempDir())
	const config = `
consul_namespace = "team"
token "node" {
  token_file     = "/node"
  agent_slots    = ["agent"]
  adopt_services = ["web-*"]
}
cleanup_token_file = "/cleanup"`
	if err := os.WriteFile("c", []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	const block = `namespace "team" {node_prefix "" read, `
	for args, want := range map[string]string{
		"policy-registration -consul-namespace team -node n": block +
			`service_prefix "" write}, node_prefix "" read, agent "n" read`,
		"policy-registration -consul-namespace default": `service_prefix "" write, node_prefix "" read, agent_prefix "" read`,
		"policy-cleanup -config c -node n -fleet-prefix f": block +
			`service_prefix "" read, key "f/n" write, session "n" write}, node "n" write, agent "n" write`,
		"policy-fleet -consul-namespace team -fleet-prefix f": `node_prefix "" read, ` + block +
			`key_prefix "f/" read}`,
		"policy-token -config c -name node -node n": `node_prefix "" read, node "n" write, service_prefix "" read, ` +
			block +
			`service_prefix "web-" write, service_prefix "" read}`,
	} {
		_, stdout, stderr := runPrinting(t, strings.Fields("init "+args)...)
		file, problems := hclsyntax.ParseConfig([]byte(stdout), args, hcl.InitialPos)
		if problems.HasErrors() {
			t.Fatalf("%s: %v\n%s", args, problems, stdout)
		}
		if got := rulesIn(file.Body.(*hclsyntax.Body)); got != want {
			t.Errorf("%s:\ngot  %s%s\nwant %s", args, got, stderr, want)
		}
	}
}

// The cleanup policy has prose of its own, and must hold the rules that doctor tries.
func TestThePrintedCleanupPolicyHasTheListedRules(t *testing.T) {
	for _, c := range []struct {
		flags, node, fleetPrefix string
		setsSlots                bool
	}{
		{},
		{"-agent-slots -fleet-prefix f", "", "f", true},
		{"-node n -fleet-prefix f", "n", "f", false},
	} {
		listed := policy.Policy{Node: c.node}
		listed.AllowCleanup(c.setsSlots, c.fleetPrefix)
		var want []string
		for _, rule := range listed.Rules {
			want = append(want, fmt.Sprintf("%s %q %s", rule.Resource, rule.Segment, rule.Access))
		}
		_, stdout, _ := runPrinting(t, strings.Fields("init policy-cleanup "+c.flags)...)
		file, _ := hclsyntax.ParseConfig([]byte(stdout), "", hcl.InitialPos)
		got := strings.Split(rulesIn(file.Body.(*hclsyntax.Body)), ", ")
		slices.Sort(got)
		slices.Sort(want)
		if !slices.Equal(got, want) {
			t.Errorf("%q: got %q, want %q", c.flags, got, want)
		}
	}
}
