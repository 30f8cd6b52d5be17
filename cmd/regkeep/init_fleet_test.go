package main

import (
	"os"
	"strings"
	"testing"
)

func TestInitPrintsForOneNodeOfAFleet(t *testing.T) {
	t.Chdir(t.TempDir())
	_, fleet, _ := runPrinting(t, "init", "config")
	fleet += `
token "web" {
  vault_creds = "consul/creds/web"
  agent_slots = ["config_file_service_registration"]
  services    = ["web"]
  token_sink  = "/run/{node}/web"
}
token "apps" {
  vault_creds    = "consul/creds/svc-{node}-{service}"
  adopt_services = ["app-*"]
  services       = ["app-1"]
}`
	for name, text := range map[string]string{"c": fleet, "pinned": fleet + "\nnode_name = \"n1\""} {
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range []struct {
		args string
		code int
		want string
	}{
		{"validate -config c -node-name n1", 0, "read for the node n1"},
		{"validate -config c -node-name a/b", exitUsage, "cannot be part of a path"},
		{"init policy-vault -config c -node n1", 0, `path "consul/creds/regkeep-agent-n1"`},
		{"init policy-token -config c -name web", 0, `service "web"`},
		{"init policy-cleanup -config pinned", 0, `agent "n1"`},
		{"init systemd-tokens -config c -node n1", 0, "ReadWritePaths=-/run/n1\n"},
		{"init vault-roles -config c -node n1", 0, "consul/roles/svc-n1-app-1 app-1"},
		{"init policy-cleanup -config pinned -node n2", exitUsage, `node_name = "n1", so it is not for the node "n2"`},
		{"init policy-vault -config c", exitUsage, "give -node NAME"},
		{"init policy-cleanup -config c", exitUsage, "give -node NAME"},
		{"init policy-token -config c -name agent", exitUsage, "give -node NAME"},
		{"init policy-fleet -config c -fleet-prefix f", 0, `key_prefix "f/"`},
		{"init vault-roles -config c", exitUsage, "give -node NAME"},
		{"init config -token-file /t", 0, "\ntoken_file = \"/t\""},
	} {
		code, stdout, stderr := runPrinting(t, strings.Fields(c.args)...)
		if code != c.code || !strings.Contains(stdout+stderr, c.want) {
			t.Errorf("%s: exit code %d, want %d and %q in: %s%s", c.args, code, c.code, c.want, stdout, stderr)
		}
	}
}

func TestTheWatchOnConsulsStartReadsTheSettingsForItsNode(t *testing.T) {
	t.Chdir(t.TempDir())
	const text = "node_name = \"n1\"\nagent_tokens_file = \"/{node}.json\"\nagent_slots = [\"agent\"]"
	if err := os.WriteFile("c", []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	if settings, err := settingsInForce("c"); err != nil || settings.AgentTokensFile != "/n1.json" {
		t.Errorf("got %+v, %v", settings, err)
	}
}
