package config

import (
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"regkeep/tokens"
)

func inFile(path string) tokens.Origin {
	return tokens.Origin{Kind: tokens.SourceKinds()[0], Args: []string{path}}
}

func TestBlocksAreReadAsPeopleSaveThem(t *testing.T) {
	t.Chdir(t.TempDir())
	want := []Token{
		{Name: "node", Origin: inFile("n"), Schedule: Schedule{Overlap: 5 * time.Second}, AgentSlots: []string{"agent"}},
		{Name: "Pay.1", Origin: inFile("p"), AdoptServices: []string{"pay-*"}, TokenSink: "s", TokenSinkTemplate: "T={token}\n"},
	}
	for _, content := range []string{
		"\ufeffoverlap = \"5s\"\r\ntoken \"node\" {\r\n token_file = \" n \"\r\n agent_slots = [\" Agent\", \"agent\"]\r\n}\r\n" +
			"token \"Pay.1\" {\r\n token_file = \"p\"\r\n overlap = \"0s\"\r\n adopt_services = \"pay-*\"\r\n token_sink = \"s\"\r\n" +
			" token_sink_template = <<END\r\nT={token}\r\nEND\r\n}",
		`{"token": {"node": {"token_file": "n", "agent_slots": ["agent"]},
		  "Pay.1": {"token_file": "p", "overlap": "0s", "adopt_services": ["pay-*"], "token_sink": "s", "token_sink_template": "T={token}\n"}}, "overlap": "5s"}`,
	} {
		write(t, "c", content)
		if s := load(t, Agent, "-config c", nil); !reflect.DeepEqual(s.Tokens(), want) || s.CleanupToken() != "node" {
			t.Errorf("%q:\n got %+v\nwant %+v", content, s.Tokens(), want)
		}
	}
}

func TestBadBlocksNameTheLineAndTheRemedy(t *testing.T) {
	t.Chdir(t.TempDir())
	block := func(name string) func(...string) string {
		return func(keys ...string) string {
			return fmt.Sprintf("token %[1]q {\ntoken_file = %[1]q\n%s\n}\n", name, strings.Join(keys, "\n"))
		}
	}
	a, b := block("a"), block("b")
	var many strings.Builder
	for i := range maxBlocks + 1 {
		fmt.Fprintf(&many, "token \"t%d\" {}\n", i)
	}
	for _, c := range []struct{ file, want string }{
		{`token {}`, `c:1: a token block has one name`},
		{`tokens "a" {}`, `c:1: unexpected block "tokens"`},
		{"token \"a\" {\n token \"b\" {}\n}", `c:2: unexpected block "token"; a token block holds keys only`},
		{`token "a b" {}`, `c:1: token "a b": this is not a name`},
		{`token "Cleanup" {}`, `write "cleanup" in lower case`},
		{a() + `token "A" {}`, `c:5: token "A": the name is taken by c:1`},
		{many.String(), `c:201: token "t200": more than the limit of 200`},
		{`token "a" {}`, `c:1: token "a": it has no source`},
		{a(`vault_creds = "consul/creds/a"`), `c:2: token "a": token_file and c:3: token "a": vault_creds are alternatives`},
		{`token "a" { vault_creds = "consul/creds/a" }`, `c:1: token "a": vault_creds: no Vault address`},
		{a(`adopt = ["x"]`), `c:3: token "a": unknown key "adopt"; did you mean "adopt_services"?`},
		{a(`vault_addr = "x"`), `c:3: token "a": unknown key "vault_addr"; it is not a key of one token`},
		{a(`overlap = 0.5`), `c:3: token "a": overlap: "0.5" is not valid; give a duration`},
		{a(`agent_slots = ["master"]`), `c:3: token "a": agent_slots: "master" is not valid; give one of agent, default`},
		{a(`agent_slots = ["agent"]`) + b(`agent_slots = ["agent"]`), `c:7: token "b": agent_slots: the slot "agent" is also in c:3`},
		{a(`token_sink = "s"`, `token_sink_template = "SECRET"`), `c:4: token "a": token_sink_template: it has no {token}`},
		{a(`token_sink_group = "0"`), `c:3: token "a": token_sink_group: it needs token_sink`},
		{a(`token_sink = "s"`, `token_sink_group = "no-such-group"`), `c:4: token "a": token_sink_group: there is no group`},
		{a(`token_sink = "b"`) + b(), `c:3: token "a": token_sink: it would overwrite the file of c:6`},
		{a(`services_dir = "d"`) + b(`services_dir = "./d/"`), `c:7: token "b": services_dir: it is also in c:3`},
		{a() + `token "b" { token_file = "a" }`, `c:5: token "b": token_file: it is also in c:2`},
		{"token \"cleanup\" {\ntoken_file = \"a\"\ntoken_sink = \"s\"\n}", `c:3: token "cleanup": token_sink: the cleanup token is never handed on`},
		{"token_sink = \"s\"\ntoken \"registration\" {}", `c:1: token_sink is a setting of the registration token, which has a block at c:2`},
		{"cleanup_token_file = \"s\"\ntoken \"cleanup\" {}", `c:1: cleanup_token_file is a setting of the cleanup token`},
		{a() + `adopt = ["x"]`, `c:5: adopt: it is for the registration token, and there is none`},
		{a() + `agent_tokens_file = "t.json"`, `c:5: agent_tokens_file: no token has agent_slots`},
		{a(`agent_slots = "agent"`) + `agent_tokens_file = "t.hcl"`, `c:5: agent_tokens_file: Consul takes it for JSON only`},
		{a(`extend_workloads = true`), `c:3: token "a": extend_workloads: it lends a service its own token`},
		{"token \"s\" {\nvault_creds = \"c/creds/s-{service}\"\nadopt_services = \"*\"\nextend_workloads = true\n}\n" + a() +
			"gateway = \"127.0.0.1:8599\"\nvault_addr = \"http://127.0.0.1:8200\"\nvault_token_file = \"v\"",
			`c:4: token "s": extend_workloads: only Nomad can say when an extension must end; set nomad_addr`},
		{`token "s" { vault_creds = "consul/creds/s-{name}" }`, `c:1: token "s": vault_creds: only {node} and {service} are replaced`},
		{`token "s" { vault_creds = "{service}/creds/s" }`, `only {node} and {service} are replaced`},
		{`vault_creds = "consul/creds/s-{service}"`, `c:1: vault_creds: the registration token is one token`},
		{`token "s" { vault_creds = "consul/creds/s-{service}" }`, `add a token "cleanup"`},
		{a() + "token \"s\" {\nvault_creds = \"c/creds/s-{service}\"\ntoken_sink = \"s\"\n}", `c:7: token "s": token_sink: it is for one token`},
		{"cleanup_vault_creds = \"c/creds/admin\"\ntoken \"s\" { vault_creds = \"c/creds/{service}\" }", `could lead to the role of the cleanup token`},
		{a() + "token \"s\" { vault_creds = \"c/creds/s-{service}\" }\ntoken \"t\" { vault_creds = \"c/creds/s-admin-{service}\" }", `could lead to the role of the t token`},
		{`{"token": "SECRET"}`, `write "token": {"NAME"`},
		{"{\"token\": {\"a\":\n{\"sink\": 1}}}", `c:2: token "a": unknown key "sink"; did you mean "token_sink"?`},
	} {
		write(t, "c", c.file)
		_, err := bind(t, Agent, "-config c").Load(env{}.get)
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "\n") || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%.200q: got %v, want one line with %q and no secret", c.file, err, c.want)
		}
	}
}
