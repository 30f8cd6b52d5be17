package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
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
		"policy-registration -consul-namespace team -node n": `node_prefix "" read, agent "n" read, ` + block +
			`service_prefix "" write}`,
		"policy-registration -consul-namespace default": `service_prefix "" write, node_prefix "" read, agent_prefix "" read`,
		"policy-cleanup -config c -node n -fleet-prefix f": `node "n" write, agent "n" write, ` + block +
			`service_prefix "" read, key "f/n" write, session "n" write}`,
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

// The rules are those that release 83f2847 printed, in any order.
func TestThePrintedPoliciesGrantWhatTheyDid(t *testing.T) {
	for args, want := range map[string]string{
		"policy-registration":              `agent_prefix "" read, node_prefix "" read, service_prefix "" write`,
		"policy-registration -node-checks": `agent_prefix "" read, node_prefix "" write, service_prefix "" write`,
		"policy-registration -node-checks -node n": `agent "n" read, node "n" write, node_prefix "" read, ` +
			`service_prefix "" write`,
		"policy-cleanup": `agent_prefix "" read, node_prefix "" write, service_prefix "" read`,
		"policy-cleanup -agent-slots -fleet-prefix f": `agent_prefix "" write, key_prefix "f/" write, ` +
			`node_prefix "" write, service_prefix "" read, session_prefix "" write`,
		"policy-cleanup -node n -fleet-prefix f": `agent "n" read, key "f/n" write, node "n" write, ` +
			`service_prefix "" read, session "n" write`,
		"policy-fleet -fleet-prefix f": `key_prefix "f/" read, node_prefix "" read`,
	} {
		_, stdout, _ := runPrinting(t, strings.Fields("init "+args)...)
		file, _ := hclsyntax.ParseConfig([]byte(stdout), "", hcl.InitialPos)
		rules := strings.Split(rulesIn(file.Body.(*hclsyntax.Body)), ", ")
		slices.Sort(rules)
		if got := strings.Join(rules, ", "); got != want {
			t.Errorf("%s:\ngot  %s\nwant %s", args, got, want)
		}
	}
}

func TestAPolicyForAFleetsSettingsNeedsItsNode(t *testing.T) {
	t.Chdir(t.TempDir())
	const config = `
cleanup_vault_creds = "consul/creds/cleanup-{node}"
token "web" {
  vault_creds = "consul/creds/web"
  agent_slots = ["config_file_service_registration"]
  services    = ["web"]
}
token "each" {
  vault_creds = "consul/creds/svc-{node}.{service}"
  services    = ["db"]
}`
	if err := os.WriteFile("c", []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	for args, want := range map[string]string{
		"policy-vault": "give -node NAME", "policy-cleanup": "give -node NAME", "vault-roles": "give -node NAME",
		"policy-vault -node n":   `path "consul/creds/cleanup-n" {`,
		"policy-cleanup -node n": `agent "n" {`,
		"vault-roles -node n":    "make_role consul/roles/svc-n.db db\n",
		"policy-token -name web": `service "web" {`,
	} {
		_, stdout, stderr := runPrinting(t, strings.Fields("init "+args+" -config c")...)
		if !strings.Contains(stdout+stderr, want) {
			t.Errorf("%s: got %s%s, want %s", args, stdout, stderr, want)
		}
	}
}
