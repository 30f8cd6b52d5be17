package main

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

func runPrinting(t *testing.T, args ...string) (code int, stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	code = run(t.Context(), args, console{&out, &errs})
	return code, out.String(), errs.String()
}

func TestInitRefusesBadValues(t *testing.T) {
	for _, args := range [][]string{
		{"unit"},
		{"config", "extra"},
		{"policy-nomad", "-node", "a"},
		{"policy-cleanup", "-node", ""},
		{"policy-cleanup", "-node", "web-*"},
		{"policy-cleanup", "-node", "a\nb"},
		{"policy-vault", "-vault-creds", "consul/creds/*"},
		{"config", "-token-file", "/a", "-vault-creds", "a/b"},
		{"config", "-vault-addr", "https://me:secret@vault"},
		{"config", "-vault-addr", "vault:8200"},
		{"config", "-vault-addr", "https://vault:"},
		{"config", "-consul-addr", ":8500"},
		{"config", "-consul-addr", "me:secret@localhost:8500"},
		{"config", "-nomad-addr", "http://localhost:99999"},
		{"config", "-http", "127.0.0.1:0"},
		{"systemd", "-bin", "regkeep"},
		{"systemd", "-bin", "/$a"},
		{"systemd", "-user", "a b"},
		{"systemd", "-token-sink", "/token"},
		{"systemd-socket", "-gateway", "0.0.0.0:8501"},
		{"systemd-socket", "-gateway", "localhost:8501"},
		{"systemd-socket", "-gateway", "unix:///" + strings.Repeat("a", 200)},
		{"nomad", "-state-dir", "/${a}"},
		{"nomad", "-datacenter", "a,b"},
		{"nomad-cleanup", "-cron", "often"},
		{"nomad", "-consul-login-method", "m", "-vault-role", "r"},
		{"consul-login"},
		{"consul-login", "-consul-login-method", "a;b"},
		{"consul-login", "-nomad-addr", "https://nomad/'a", "-consul-login-method", "m"},
	} {
		code, stdout, stderr := runPrinting(t, append([]string{"init"}, args...)...)
		if code != exitUsage || stdout != "" || !strings.Contains(stderr, args[min(1, len(args)-1)]) || strings.Contains(stderr, "secret") {
			t.Errorf("init %q: exit code %d, stdout %q, stderr %q", args, code, stdout, stderr)
		}
	}
}

func TestInitTakesFlagsOnEitherSideAndEscapesThem(t *testing.T) {
	for _, args := range [][]string{
		{"init", "policy-registration", "-node", `a"b`, "-node-checks"},
		{"init", "-node", `a"b`, "-node-checks", "policy-registration"},
		{"init", "-node", `a"b`, "policy-registration", "-node-checks"},
	} {
		if _, stdout, stderr := runPrinting(t, args...); !strings.Contains(stdout, `node "a\"b" {`+"\n  policy = \"write\"") {
			t.Errorf("%q printed %s%s", args, stdout, stderr)
		}
	}
}

func TestVaultRolesTakeOnlyPlainNames(t *testing.T) {
	t.Chdir(t.TempDir())
	config := "cleanup_token_file = \"t\"\ntoken \"apps\" { vault_creds = \"/dc1/consul/creds/svc-{service}\" }"
	if err := os.WriteFile("c", []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	for service, want := range map[string]string{
		"web": "make_role dc1/consul/roles/svc-web web\n", "Web": "no capitals", "a;b": "cannot be part",
		"../sys": "cannot be part", "*": "cannot be part",
	} {
		if code, stdout, stderr := runPrinting(t, "init", "vault-roles", "-config", "c", "-service", service); !strings.Contains(stdout+stderr, want) || (code == 0) != (service == "web") {
			t.Errorf("%s: exit code %d: %s%s", service, code, stdout, stderr)
		}
	}
}

func TestPoliciesFollowTheBlocks(t *testing.T) {
	t.Chdir(t.TempDir())
	err := os.WriteFile("c", []byte(`
cleanup_vault_creds = "consul/creds/admin"
token "node" {
  vault_creds = "consul/creds/node"
  agent_slots = ["agent"]
}
token "pay" {
  token_file     = "/pay"
  adopt_services = ["pay-*", "db"]
}
token "dns" {
  token_file  = "/dns"
  agent_slots = ["default"]
}
token "odd" {
  token_file     = "/odd"
  adopt_services = ["*-api"]
}`), 0o600)
	if err != nil {
		t.Fatal(err)
	}
	vaultRulesOf := func(role string) string {
		const rules = `path "P" read, path "sys/leases/renew/P/*" update, path "sys/leases/revoke/P/*" update`
		return strings.ReplaceAll(rules, "P", "consul/creds/"+role)
	}
	for args, want := range map[string]string{
		"policy-token -name pay":                      `service_prefix "pay-" write, service "db" write, service "db-sidecar-proxy" write, node_prefix "" read`,
		"policy-token -name node -node n":             `node "n" write, service_prefix "" read`,
		"policy-token -name odd -service a-*":         "give it to -service-pattern",
		"policy-token -name odd -service-pattern a-*": `service_prefix "a-" write, node_prefix "" read`,
		"policy-token -name dns":                      `node_prefix "" read, service_prefix "" read, query_prefix "" read`,
		"policy-token -name dns -service web":         `default_slot_writer = "dns"`,
		"policy-token -name dns -node-checks":         `default_slot_writer = "dns"`,
		"policy-cleanup -node n":                      `service_prefix "" read, node "n" write, agent "n" write`,
		"policy-vault":                                vaultRulesOf("node") + ", " + vaultRulesOf("admin"),
		"policy-token -name odd":                      `cannot match "*-api"`,
		"policy-token":                                "give one of the tokens in c: node, pay, dns, odd, cleanup",
	} {
		_, stdout, stderr := runPrinting(t, strings.Fields("init "+args+" -config c")...)
		var rules []string
		for _, match := range regexp.MustCompile(`(?m)^(\w+ ".*") \{\n.*?"(\w+)"`).FindAllStringSubmatch(stdout, -1) {
			rules = append(rules, match[1]+" "+match[2])
		}
		if got := strings.Join(rules, ", "); got != want && !strings.Contains(stderr, want) {
			t.Errorf("%s: got %s%s, want %s", args, got, stderr, want)
		}
	}
}
