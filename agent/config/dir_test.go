package config

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

const mainWithDir = `config_dir = "d"
state_dir          = "state"
overlap            = "5s"
vault_addr         = "http://127.0.0.1:1"
vault_token_file   = "login"
consul_key_file    = "key"
consul_cert_file   = "cert"
agent_tokens_file  = "consul.d/tokens.json"
vault_creds        = "consul/creds/all"
adopt_services     = ["*"]
token "cleanup" { vault_creds = "consul/creds/cleanup-{node}" }
token "web" {
  vault_creds  = "consul/creds/web"
  agent_slots  = ["agent"]
  services     = ["web"]
  services_dir = "web.d"
}
`

func teamBlock(name string, keys ...string) string {
	return fmt.Sprintf("token %[1]q {\nvault_creds = \"consul/creds/%[1]s\"\n%s\n}\n", name, strings.Join(keys, "\n"))
}

// inFleet has the settings c in a new working directory, with an empty config_dir d.
func inFleet(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, os.Mkdir("d", 0o700))
	must(t, os.Mkdir("state", 0o700))
	write(t, "c", mainWithDir)
}

func namesOf(s *Settings) (names []string) {
	for _, token := range s.Tokens() {
		names = append(names, token.Name+" "+token.File)
	}
	return names
}

func TestTeamsBlocksComeAfterTheMainFiles(t *testing.T) {
	inFleet(t)
	write(t, "d/b.hcl", teamBlock("b", `adopt_services = ["b-*"]`, `token_sink = "sinks/b"`,
		`gateway_key_file = "b.key"`))
	write(t, "d/a.JSON", "\ufeff"+`{"token": {"a": {"vault_creds": "consul/creds/a-{node}"}}}`)
	write(t, "d/none.hcl", "# This team has left.")
	for _, leftover := range []string{"b.hcl~", ".b.hcl", ".b.hcl.swp", "#b.hcl#",
		"b.hcl.dpkg-old", "b.hcl.rpmnew", "README"} {
		write(t, "d/"+leftover, teamBlock("b"))
	}
	must(t, os.Symlink("gone", "d/.#b.hcl"))
	must(t, os.Symlink("../c", "d/main.hcl"))

	s, err := loadOn(t, "n", Agent, "-config c")
	must(t, err)
	want := []string{"cleanup ", "web ", "registration ", "a d/a.JSON", "b d/b.hcl"}
	if a := s.Token("a"); !slices.Equal(namesOf(s), want) || a.VaultCreds() != "consul/creds/a-n" ||
		a.Overlap != s.Overlap {
		t.Errorf("got %q, and %+v", namesOf(s), a)
	}
	t.Chdir("state")
	if s, err := Describe("../c"); err != nil || len(s.Files()) != 4 || s.ConfigDir != "../d" {
		t.Errorf("from another directory: %+v, %v", s, err)
	}
}

func TestATeamCannotReachWhatIsNotItsOwn(t *testing.T) {
	inFleet(t)
	must(t, os.Symlink("state", "link"))
	write(t, "d/a.hcl", teamBlock("a", `adopt_services = ["a-*"]`, `token_sink = "a.token"`))
	from := func(source string) string { return "token \"b\" {\n" + source + "\n}" }
	for file, wants := range map[string][]string{
		`dry_run = true`:          {"d/b.hcl:1: dry_run: config_dir takes only token blocks"},
		`overlap = "1s"`:          {"d/b.hcl:1: overlap: it is also given at c:3"},
		`config_dir = "/"`:        {"d/b.hcl:1: config_dir: it is also given at c:1"},
		`tokn = 1`:                {`d/b.hcl:1: unknown key "tokn"`},
		"":                        {"d/b.hcl is empty"},
		teamBlock("A"):            {"d/b.hcl:1", "the name is taken by d/a.hcl:1"},
		teamBlock("web"):          {"d/b.hcl:1", "the name is taken by c:12"},
		teamBlock("registration"): {"d/b.hcl:1", "c:9"},

		teamBlock("b", `on_rotate = "id"`):                 {"on_rotate: a block in config_dir cannot have this"},
		teamBlock("b", `agent_slots = ["default"]`):        {"agent_slots: a block in config_dir cannot have this"},
		teamBlock("b", `policies = ["global-management"]`): {"policies: a block in config_dir cannot have this"},
		teamBlock("b", `extend_workloads = true`):          {"extend_workloads: a block in config_dir cannot have this"},

		from(`vault_creds = "consul/creds/all"`):            {"it is the role of c:9"},
		from(`vault_creds = "/root/consul/creds/ALL"`):      {"it is the role of c:9"},
		from(`vault_creds = "consul/creds/a"`):              {"d/a.hcl:2", "d/b.hcl:2"},
		from(`vault_creds = "consul/creds/cleanup-{node}"`): {"it is the role of c:11"},
		from(`vault_creds = "consul/creds/cleanup-other"`):  {"it is the role of c:11"},
		from(`vault_creds = "consul/creds/all/."`):          {"takes only a path such as"},
		from(`vault_creds = "auth/token/lookup-self"`):      {"takes only a path such as"},
		from(`vault_creds = "consul/creds/{service}"`):      {"could lead to the role of"},

		teamBlock("b", `adopt_services = ["*"]`):    {"covers other teams' services"},
		teamBlock("b", `adopt_services = ["A*"]`):   {"d/a.hcl:1", "d/b.hcl:1", "overlaps"},
		teamBlock("b", `services = ["a-api"]`):      {"d/a.hcl:1", "d/b.hcl:1", "overlaps"},
		teamBlock("b", `adopt_services = ["we*x"]`): {`overlaps "web" of c:12`},

		from(`token_file = "login"`):                         {"it reaches what c:5"},
		from("token_file = \"other\"\ntoken_sink = \"s\""):   {"hands on only tokens from Vault"},
		from("token_file = \"other\"\nservices_dir = \"s\""): {"hands on only tokens from Vault"},
		teamBlock("b", `gateway_key_file = "login"`):         {"it reaches what c:5"},
		teamBlock("b", `token_sink = "a.token"`):             {"d/a.hcl:4", "d/b.hcl:3"},
		teamBlock("b", `token_sink = "web.d/x.hcl"`):         {"it reaches what c:16"},
		teamBlock("b", `token_sink = "consul.d/x.hcl"`):      {"cannot write in consul.d"},
		teamBlock("b", `token_sink = "link/leases.d/x"`):     {"cannot write in state"},
		teamBlock("b", `token_sink = "d/x.hcl"`):             {"cannot write in d"},
		teamBlock("b", `token_sink = "key"`):                 {"cannot write in key"},
		teamBlock("b", `token_sink = "/etc/nomad.d/x.hcl"`):  {"cannot write in /etc"},
	} {
		write(t, "d/b.hcl", file)
		_, err := loadOn(t, "n", Agent, "-config c")
		wantError(t, err, wants...)
		_, err = Describe("c")
		wantError(t, err, wants...)
		load(t, Client, "-config c", nil) // status must go on working
	}

	write(t, "d/b.hcl", "gc = false")
	write(t, "d/c.json", `{"gc": true}`)
	_, err := Describe("c")
	wantError(t, err, "d/c.json:1: gc: it is also given at d/b.hcl:1")
}

func TestATeamsTokenNeverServesTheNode(t *testing.T) {
	inFleet(t)
	write(t, "c", `config_dir = "d"`)
	for name, want := range map[string]string{
		"a": "it would serve as the node's cleanup token", "cleanup": "is the node's", "registration": "is the node's",
	} {
		write(t, "d/a.hcl", teamBlock(name))
		_, err := Describe("c")
		wantError(t, err, want)
	}
}

func TestTheDirectoryMustBeWholeAndWithinTheLimits(t *testing.T) {
	inFleet(t)
	refused := func(args, want string) {
		t.Helper()
		_, err := loadOn(t, "n", Agent, "-config c "+args)
		wantError(t, err, want)
	}
	refused("-config-dir missing", "-config-dir: open missing: no such file")
	refused("-config-dir c", "c is not a directory")
	must(t, os.Symlink("gone", "d/a.hcl"))
	refused("", "c:1: config_dir: stat d/a.hcl")
	must(t, os.Remove("d/a.hcl"))
	for i := range maxBlocks - 1 {
		write(t, fmt.Sprintf("d/%03d.hcl", i), teamBlock(fmt.Sprint("t", i)))
	}
	refused("", "more than the limit of 200 token blocks")
	for _, name := range []string{"d/000.hcl", "d/001.hcl"} {
		write(t, name, strings.Repeat("#", maxFileSize/2))
	}
	refused("", "past the limit of 200 files and 1024 KiB")
}

func TestTheLastGoodSettingsHaveTheTeamsFiles(t *testing.T) {
	inFleet(t)
	write(t, "c", strings.Replace(mainWithDir, `"state"`, `"{node}"`, 1))
	write(t, "d/a.hcl", teamBlock("a"))
	s, err := loadOn(t, "state", Agent, "-config c")
	must(t, err)
	must(t, s.Remember())
	resume := func(wantEdited bool) {
		t.Helper()
		kept, edited := bind(t, Agent, "-config c").Resume(env{}.get, "state")
		if kept == nil || edited != wantEdited || !slices.Equal(namesOf(kept), namesOf(s)) {
			t.Errorf("got %+v, and edited is %t", kept, edited)
		}
	}
	resume(false)
	write(t, "d/b.hcl", "typo")
	resume(true)
	must(t, os.RemoveAll("d"))
	resume(true)
}
