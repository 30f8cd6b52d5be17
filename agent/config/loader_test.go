package config

import (
	"flag"
	"fmt"
	"io"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

type env map[string]string

func (e env) get(name string) string { return e[name] }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, content string) {
	t.Helper()
	must(t, os.WriteFile(path, []byte(content), 0o600))
}

func bind(t *testing.T, c Command, args string) *Loader {
	t.Helper()
	fs := flag.NewFlagSet("", flag.ContinueOnError)
	fs.SetOutput(io.Discard)
	l := Bind(fs, c)
	must(t, fs.Parse(strings.Fields(args)))
	return l
}

func load(t *testing.T, c Command, args string, e env) *Settings {
	t.Helper()
	s, err := bind(t, c, args).Load(e.get)
	must(t, err)
	return s
}

func TestFlagBeatsFileBeatsEnvironment(t *testing.T) {
	t.Chdir(t.TempDir())
	e := env{"CONSUL_HTTP_ADDR": "127.0.0.1:1", "CONSUL_NAMESPACE": "env", "CONSUL_PARTITION": "env", "CONSUL_HTTP_SSL_VERIFY": "false"}
	want := defaults()
	want.File, want.Consul.Addr, want.Consul.Namespace, want.Consul.Partition = "c", "127.0.0.1:3", "file", "env"
	want.Rules.Adopt, want.Rules.Exclude, want.GC, want.Rules.MaxDeletes, want.Rules.Grace = []string{"x", "y"}, []string{"c"}, false, 0, time.Nanosecond
	want.Consul.TLS.SkipVerify = true
	want.tokens = []Token{{Name: "registration", Schedule: want.Schedule, OnRotate: "echo ${A}"}}
	for _, content := range []string{
		"\ufeff# comment\r\nconsul_addr = \"127.0.0.1:2\"\r\nconsul_namespace = \" file \"\r\nadopt = [\"a\", \"b\"]\r\nexclude = \"c\"\r\n" +
			"gc = false\r\nmax_deletes = 0\r\noverlap = null\r\non_rotate = \"echo $${A}\"",
		"\ufeff\n " + `{"consul_addr": "127.0.0.1:2", "consul_namespace": "file", "adopt": ["a"], "exclude": ["c"], "gc": false, "max_deletes": 0, "on_rotate": "echo ${A}"}`,
	} {
		write(t, "c", content)
		got := load(t, Agent, "-config c --consul-addr 127.0.0.1:3 -adopt x -adopt y -grace 0s", e)
		want.files = got.files
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%q:\n got %+v\nwant %+v", content, got, want)
		}
	}
}

func TestLoadAgainReadsTheFileAgain(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "c", `overlap = "5s"`)
	l := bind(t, Agent, "-config c -adopt a")
	first, err := l.Load(env{}.get)
	must(t, err)
	write(t, "c", "# all defaults")
	second, err := l.Load(env{}.get)
	must(t, err)
	if first.Overlap != 5*time.Second || second.Overlap != time.Minute || second.Rules.Grace != 0 || !slices.Equal(second.Rules.Adopt, []string{"a"}) {
		t.Fatalf("first %+v\nsecond %+v", first, second)
	}
}

func TestHigherSourceDisplacesItsAlternative(t *testing.T) {
	t.Chdir(t.TempDir())
	e := env{"VAULT_ADDR": "http://127.0.0.1:1", "VAULT_TOKEN": "v", "CONSUL_HTTP_TOKEN": "c", "CONSUL_HTTP_TOKEN_FILE": "env"}
	write(t, "c", "token_file = \"t\"\nvault_role_id_file = \"r\"\nvault_secret_id_file = \"s\"")
	s := load(t, Agent, "-config c -vault-creds consul/creds/web -vault-token-file v", e)
	if token, login := s.Tokens()[0], s.Vault.Login; token.VaultCreds() == "" || !token.Given.IsZero() ||
		login.RoleIDFile+login.SecretIDFile != "" || !login.Token.IsZero() {
		t.Fatalf("a displaced source is left: %+v", s)
	}
}

func TestOneFileServesAllCommands(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "c", "state_dir = \"s\"\ndry_run = true\nconsul_ca_file = \"for-another-user\"")
	if s := load(t, Client, "-config c -json", env{"CONSUL_HTTP_ADDR": "::"}); s.StateDir != "s" || !s.JSON {
		t.Errorf("client: %+v", s)
	}
	if s := load(t, Cleanup, "-config c -consul-ca-file=", env{"VAULT_ADDR": "for another tool"}); s.DryRun {
		t.Errorf("cleanup took a setting of the daemon")
	}
}

func TestMistakesGetOneClearLine(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "file", "not PEM")
	must(t, os.Symlink(".", "link"))
	const vault = "-vault-creds consul/creds/web -vault-addr http://127.0.0.1:1 "
	for _, c := range []struct {
		args, file string
		env        env
		want       string
	}{
		{args: "-config missing", want: "-config: stat missing"},
		{args: "-config=", want: "-config: it is empty"},
		{args: "-config a -config b", want: "files are not merged"},
		{file: "\nconsul_adr = \"x\"", want: `c:2: unknown key "consul_adr"; did you mean "consul_addr"?`},
		{file: "{\n\n\"dry-run\": true}", want: `c:3: unknown key "dry-run"; did you mean "dry_run"?`},
		{file: `token = "SECRET"`, want: `did you mean "token_file"?`},
		{file: `frobnicate = 1`, want: "regkeep agent -h"},
		{file: "SECRET-1234", want: "c:1: "},
		{file: `{"gc": SECRET}`, want: "c:1: "},
		{file: "{\n\"exclude\": \"caf\xe9\"}", want: "c:2: this is not UTF-8"},
		{file: "consul {\n}", want: `c:1: unexpected block "consul"`},
		{file: "gc = true\ngc = false", want: "c:2: Attribute redefined"},
		{file: `on_rotate = "echo ${HOME}"`, want: "write $${"},
		{file: `overlap = "30 min"`, want: `c:1: overlap: "30 min" is not valid; give a duration`},
		{file: `state_dir = ["a"]`, want: "give one string"},
		{file: `adopt = [["a"]]`, want: "give a list of strings"},
		{file: "token_file = \"t\"\nvault_creds = \"a/b\"", want: "c:1: token_file and c:2: vault_creds are alternatives"},
		{args: "-grace -1s", want: "-grace: "},
		{args: "-max-deletes -1", want: "-max-deletes: "},
		{args: "-gc=maybe", want: "give true or false"},
		{args: "-exclude=", want: "-exclude: "},
		{args: "-log-level loud", want: "-log-level: "},
		{args: "-consul-addr localhost", want: "no valid port"},
		{args: "-consul-addr=", want: "-consul-addr: "},
		{args: "-consul-addr ftp://localhost:1", want: "unknown scheme"},
		{args: "-consul-addr http://u:SECRET@localhost:99999", want: "no valid port"},
		{args: "-consul-addr http://u:1/SECRET@localhost:1", want: "-consul-addr: "},
		{args: "-consul-addr http://localhost:1?token=SECRET", want: "-consul-addr: "},
		{args: "-vault-addr localhost:8200", want: "no scheme"},
		{env: env{"NOMAD_ADDR": "http://"}, want: "NOMAD_ADDR: "},
		{env: env{"CONSUL_HTTP_TOKEN": "SECRET twice"}, want: "CONSUL_HTTP_TOKEN: "},
		{args: "-cleanup-vault-creds consul/creds/web", want: "-cleanup-vault-creds: no Vault address"},
		{args: vault, want: "no Vault login"},
		{args: vault + "-vault-creds web", want: "not a path in Vault"},
		{args: vault + "-vault-secret-id-file s", want: "-vault-secret-id-file: it needs -vault-role-id-file"},
		{args: "-consul-cert-file file", want: "needs -consul-key-file"},
		{args: "-consul-cert-file file -consul-key-file file", want: "-consul-cert-file and -consul-key-file: "},
		{args: "-nomad-addr localhost:1 -nomad-ca-file file", want: "-nomad-ca-file: file holds no certificate"},
		{env: env{"CONSUL_HTTP_SSL": "1", "CONSUL_CAPATH": "missing"}, want: "CONSUL_CAPATH: "},
		{args: "-consul-data-dir file", want: "-consul-data-dir: file is not a directory"},
		{args: "-services-dir file", want: "-services-dir: "},
		{args: "-state-dir file/below", want: "-state-dir: "},
		{args: "-token-file .", want: "-token-file: . is not a regular file"},
		{args: "-token-file t -token-sink link/t", want: "-token-sink: it would overwrite the file of -token-file"},
		{args: "-gateway 127.0.0.1:1", want: "needs -gateway-key-file"},
		{args: "-gateway-key-file k -gateway :1", want: "not a loopback address"},
		{args: "-gateway-key-file k -gateway unix://relative", want: "not absolute"},
		{args: "-gateway-key-file k -gateway 127.0.0.1:8500", want: "the Consul agent itself"},
		{args: "-http 9180", want: "-http: "},
	} {
		if c.file != "" {
			write(t, "c", c.file)
			c.args = "-config c"
		}
		_, err := bind(t, Agent, c.args).Load(c.env.get)
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "\n") || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%s %q %v: got %v, want one line with %q and no secret", c.args, c.file, c.env, err, c.want)
		}
	}
}

func TestAddresses(t *testing.T) {
	for _, c := range []struct {
		args string
		env  env
		want string
	}{
		{"", nil, "http://127.0.0.1:8500"},
		{"-consul-addr [::1]:1", env{"CONSUL_HTTP_SSL": "true"}, "https://[::1]:1"},
		{"", env{"CONSUL_HTTP_SSL": "true", "CONSUL_HTTP_ADDR": "http://localhost:1"}, "https://localhost:1"},
		{"-consul-addr http://localhost:1", env{"CONSUL_HTTP_SSL": "true"}, "http://localhost:1"},
		{"-consul-addr https://u:SECRET@localhost/prefix/", env{"CONSUL_HTTP_TOKEN": "SECRET"}, "https://localhost/prefix"},
		{"", env{"CONSUL_CACERT": "for-another-tool"}, "http://127.0.0.1:8500"},
	} {
		s := load(t, Agent, c.args, c.env)
		e, err := s.Consul.Parse()
		must(t, err)
		if printed := fmt.Sprintf("%+v %s", s, s.Consul.Addr); e.URL.String() != c.want || strings.Contains(printed, "SECRET") {
			t.Errorf("%s %v: %s, want %s; prints as %s", c.args, c.env, e.URL, c.want, printed)
		}
	}
}

func TestReferenceListsEverySetting(t *testing.T) {
	doc, err := os.ReadFile("../../docs/configuration.md")
	must(t, err)
	_, section, _ := strings.Cut(string(doc), "## Settings")
	listed := map[string]string{}
	for _, match := range regexp.MustCompile("(?m)^\\| (`-.*?) \\|").FindAllStringSubmatch(section, -1) {
		for item := range strings.SplitSeq(match[1], ", ") {
			listed[strings.Split(item, "`")[1]] = strings.Replace(item, "=false", "", 1)
		}
	}
	served := map[string]string{}
	for _, row := range table(defaults()) {
		item := "`-" + row.name + "`"
		if initial := row.value.String(); initial != "" {
			item += " = `" + initial + "`"
		}
		if row.env != "" {
			item += " (`" + row.env + "`)"
		}
		served["-"+row.name] = item
	}
	if diff := cmp.Diff(served, listed); diff != "" {
		t.Errorf("docs/configuration.md differs (-code +manual):\n%s", diff)
	}
}
