package config

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"
)

const fleetSettings = `
state_dir            = "state-{node}"
vault_addr           = "http://127.0.0.1:1"
vault_auth_role      = "login-{node}"
vault_role_id_file   = "{node}/role-id"
vault_secret_id_file = "secret-id"
exclude              = ["legacy-{node}"]
token "cleanup" {
  vault_creds = "consul/creds/cleanup-{node}"
  policies    = ["kv"]
}
token "web" {
  vault_creds         = "consul/creds/web"
  services            = ["web"]
  token_sink          = "{node}.token"
  token_sink_template = "{node} {token}"
  on_rotate           = "echo {node}"
}
token "apps" {
  vault_creds    = "consul/creds/svc-{node}-{service}"
  adopt_services = ["*"]
}
`

func loadOn(t *testing.T, host string, c Command, args string) (*Settings, error) {
	t.Helper()
	return bind(t, c, args).load(reading{getenv: env{}.get, host: host})
}

func wantError(t *testing.T, err error, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, want one line with %q", err, want)
		}
	}
}

func TestTheNodesNameIsPutIn(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "c", fleetSettings)
	write(t, "pinned", fleetSettings+`node_name = " Web-1.dc "`)
	described, err := Describe("c")
	must(t, err)
	forNode, err := described.ForNode("Web-1.dc")
	must(t, err)
	onHost, err := loadOn(t, "Web-1.dc", Agent, "-config c")
	must(t, err)
	const want = "state-N login-N N/role-id [legacy-N] consul/creds/cleanup-N consul/creds/svc-N-{service} N.token " +
		"{node} {token} echo {node} [web] [kv]"
	for s, name := range map[*Settings]string{
		described: NodePlaceholder, forNode: "Web-1.dc", onHost: "Web-1.dc",
		load(t, Agent, "-config pinned", nil): "Web-1.dc", load(t, Doctor, "-config pinned -node-name b", nil): "b",
	} {
		web, cleanup := s.Token("web"), s.Token("cleanup")
		got := fmt.Sprintln(s.StateDir, s.Vault.Login.Role, s.Vault.Login.RoleIDFile, s.Rules.Exclude,
			cleanup.VaultCreds(),
			s.Token("apps").VaultCreds(), web.TokenSink, web.TokenSinkTemplate, web.OnRotate,
			web.Services, cleanup.Policies)
		isNamed := s == described || s.Consul.NodeName == name
		if got != strings.ReplaceAll(want, "N", name)+"\n" || !s.UsesNode() || !isNamed {
			t.Errorf("for %s, the node %q has %s", name, s.Consul.NodeName, got)
		}
	}
	wantError(t, onHost.CheckNode("web-1.dc"), `"Web-1.dc"`, `"web-1.dc"`)
	must(t, onHost.CheckNode("Web-1.dc"))
	must(t, described.Validate("a"))
	if s := load(t, Client, "-config pinned", nil); s.StateDir != "state-Web-1.dc" {
		t.Errorf("status looks in %s", s.StateDir)
	}
	host, err := os.Hostname()
	must(t, err)
	if s, err := described.ForNode(""); CheckNodeName(host) == nil && (err != nil || s.Consul.NodeName != host) {
		t.Errorf("without a name: %+v, %v", s, err)
	}
}

func TestAFlagKeepsItsPlaceholderForTheNextReading(t *testing.T) {
	l := bind(t, Agent, "-token-file /{node}")
	for _, host := range []string{"a", "b"} {
		if s, err := l.load(reading{getenv: env{}.get, host: host}); err != nil || s.Tokens()[0].Args[0] != "/"+host {
			t.Errorf("on %s: %+v, %v", host, s, err)
		}
	}
}

func TestANameMustFitAPathOnlyIfItIsPutInOne(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "fleet", fleetSettings)
	write(t, "plain", `token_file = "t"`)
	for _, name := range []string{"../a", "a/b", "a b", "a..b", "-a", "a.", "*", "{service}", "é",
		strings.Repeat("a", 129)} {
		_, err := loadOn(t, name, Agent, "-config fleet")
		wantError(t, err, "fleet:7: exclude: the node's name", "cannot be part of a path")
		s, err := loadOn(t, name, Agent, "-config plain")
		if err != nil || s.UsesNode() || s.CheckNode("another") != nil {
			t.Errorf("settings without {node} depend on the host name %q: %v", name, err)
		}
	}
	wantError(t, load(t, Agent, "-config plain -node-name a/b", nil).CheckNode("another"), `"a/b"`, `"another"`)
}

func TestThePlaceholderIsRefusedWhereItIsNotReplaced(t *testing.T) {
	t.Chdir(t.TempDir())
	block := func(key string) string { return "token \"a\" {\ntoken_file = \"a\"\n" + key + "\n}" }
	for file, want := range map[string]string{
		`node_name = "{node}"`:                 "c:1: node_name: {node} is not replaced here",
		`config_dir = "{node}.d"`:              "c:1: config_dir: {node} is not replaced here",
		`fleet_prefix = "{node}"`:              "c:1: fleet_prefix: ",
		`vault_creds = "consul/creds/{Node}"`:  "only {node} and {service} are replaced",
		block(`adopt_services = ["a-{node}"]`): `c:3: token "a": adopt_services: {node} is not replaced here`,
		block(`services = ["a-{node}"]`):       `c:3: token "a": services: {node} is not replaced here`,
		block(`services = ["a-*"]`):            "patterns belong in adopt_services",
		block(`policies = ["a-{node}"]`):       "give each policy's name",
		block(`policies = ["a,b"]`):            "give each policy's name",
	} {
		write(t, "c", file)
		_, err := Describe("c")
		wantError(t, err, want)
	}
}

func TestDurationsAreReadAsVaultReadsThem(t *testing.T) {
	t.Chdir(t.TempDir())
	for value, want := range map[string]time.Duration{
		`"7d"`: 7 * 24 * time.Hour, `3600`: time.Hour, `" 90 "`: 90 * time.Second, `"1h30m"`: 90 * time.Minute, `0`: 0,
	} {
		write(t, "c", "overlap = "+value)
		if got := load(t, Agent, "-config c", nil).Overlap; got != want {
			t.Errorf("%s is %s", value, got)
		}
	}
	for _, value := range []string{"", "-1", "-1d", "1w", "999999999d"} {
		_, err := ParseDuration(value)
		wantError(t, err, "give a duration")
	}
}

func TestAnAdministratorNeedsNoFileAndNoToken(t *testing.T) {
	s := load(t, Admin, "", env{"VAULT_ADDR": "http://vault.test", "VAULT_TOKEN": "v", "CONSUL_HTTP_TOKEN": "c"})
	if s.Vault.Addr != "http://vault.test" || s.Vault.Login.Token.Reveal() != "v" ||
		s.Tokens()[0].Given.Reveal() != "c" {
		t.Errorf("got %+v", s)
	}
	load(t, Admin, "", nil)
}
