package integration

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"regkeep/agent/config"
	"regkeep/integration/cluster"
)

// settingSample is a value for a setting, with the flags that it cannot do without.
type settingSample struct {
	name, value string
	variable    string
	needs       []string
}

// No server is contacted with these.
func settingSamples(s *cluster.Sandbox) []settingSample {
	ca := s.NewCA()
	pair := ca.IssueClient()
	caFile := s.WriteFile("ca/ca.pem", s.ReadFile(ca.File))
	cert, key := s.WriteFile("cert.pem", s.ReadFile(pair.CertFile)), s.WriteFile("key.pem", s.ReadFile(pair.KeyFile))
	vault := []string{"-vault-addr=https://vault.test", "-vault-token-file=/vault-token"}
	samples := []settingSample{
		{"state-dir", "/state", "", nil},
		{"json", "true", "", nil},
		{"log-level", "debug", "", nil},
		{"log-json", "true", "", nil},
		{"consul-addr", "consul.test:8501", "CONSUL_HTTP_ADDR", nil},
		{"consul-ssl", "true", "CONSUL_HTTP_SSL", nil},
		{"consul-data-dir", s.Dir, "", nil},
		{"consul-namespace", "team", "CONSUL_NAMESPACE", nil},
		{"consul-partition", "part", "CONSUL_PARTITION", nil},
		{"token-file", "/token", "CONSUL_HTTP_TOKEN_FILE", nil},
		{"vault-creds", "consul/creds/web", "", vault},
		{"cleanup-token-file", "/cleanup-token", "", nil},
		{"cleanup-vault-creds", "consul/creds/cleanup", "", vault},
		{"consul-login-method", "machines", "", []string{"-consul-bearer-token-file=/jwt"}},
		{"consul-bearer-token-file", "/jwt", "", []string{"-consul-login-method=machines"}},
		{"cleanup-consul-login-method", "machines", "", []string{"-cleanup-consul-bearer-token-file=/jwt"}},
		{"cleanup-consul-bearer-token-file", "/jwt", "", []string{"-cleanup-consul-login-method=machines"}},
		{"vault-auth", "proxy", "", nil},
		{"vault-auth-role", "nodes", "", []string{"-vault-auth=kubernetes"}},
		{"vault-auth-mount", "pods", "", []string{"-vault-auth=kubernetes", "-vault-auth-role=nodes"}},
		{"vault-jwt-file", "/jwt", "", []string{"-vault-auth=kubernetes", "-vault-auth-role=nodes"}},
		{"vault-secret-id-wrapped", "true", "", []string{"-vault-role-id-file=/role-id", "-vault-secret-id-file=/secret-id"}},
		{"fleet-prefix", "regkeep/fleet", "", nil},
		{"fleet-ttl", "1m", "", nil},
		{"spend-credential", "true", "", nil},
		{"token-sink", "/sink", "", nil},
		{"token-sink-group", "100", "", []string{"-token-sink=/sink"}},
		{"token-sink-template", "TOKEN={token}", "", []string{"-token-sink=/sink"}},
		{"agent-slots", "agent", "", nil},
		{"agent-tokens-file", "/tokens.json", "", []string{"-agent-slots=agent"}},
		{"adopt-services", "web-*", "", nil},
		{"on-rotate", "true", "", []string{"-token-sink=/sink"}},
		{"rotate-every", "7m", "", append([]string{"-vault-creds=consul/creds/web"}, vault...)},
		{"overlap", "8s", "", nil},
		{"vault-addr", "https://vault.test", "VAULT_ADDR", []string{"-vault-creds=consul/creds/web", "-vault-token-file=/vault-token"}},
		{"vault-namespace", "team", "VAULT_NAMESPACE", nil},
		{"vault-token-file", "/vault-token", "", nil},
		{"vault-role-id-file", "/role-id", "", []string{"-vault-secret-id-file=/secret-id"}},
		{"vault-secret-id-file", "/secret-id", "", []string{"-vault-role-id-file=/role-id"}},
		{"vault-approle-mount", "nodes", "", nil},
		{"nomad-addr", "http://nomad.test", "NOMAD_ADDR", nil},
		{"nomad-region", "west", "NOMAD_REGION", nil},
		{"nomad-node-id", "0b1c2d3e-0000-4000-8000-000000000000", "", nil},
		{"nomad-token-file", "/nomad-token", "", nil},
		{"adopt", "web-*", "", nil},
		{"exclude", "db-*", "", nil},
		{"services-dir", "/services", "", nil},
		{"dry-run", "true", "", nil},
		{"gc", "false", "", nil},
		{"grace", "9s", "", nil},
		{"max-deletes", "7", "", nil},
		{"real-time", "false", "", nil},
		{"include-lost", "true", "", nil},
		{"gateway", "unix:///gateway.sock", "", []string{"-gateway-key-file=/key"}},
		{"gateway-key-file", "/key", "", nil},
		{"http", "127.0.0.1:9180", "", nil},
		{"consul-tls-skip-verify", "true", "CONSUL_HTTP_SSL_VERIFY", nil},
		{"vault-tls-skip-verify", "true", "VAULT_SKIP_VERIFY", nil},
		{"nomad-tls-skip-verify", "true", "NOMAD_SKIP_VERIFY", nil},
	}
	for _, server := range []string{"consul", "vault", "nomad"} {
		prefix := strings.ToUpper(server)
		samples = append(samples, []settingSample{
			{server + "-ca-file", caFile, prefix + "_CACERT", nil},
			{server + "-ca-path", filepath.Dir(caFile), prefix + "_CAPATH", nil},
			{server + "-cert-file", cert, prefix + "_CLIENT_CERT", []string{"-" + server + "-key-file=" + key}},
			{server + "-key-file", key, prefix + "_CLIENT_KEY", []string{"-" + server + "-cert-file=" + cert}},
			{server + "-tls-server-name", "name.test", prefix + "_TLS_SERVER_NAME", nil},
		}...)
	}
	return samples
}

func loadSettings(command config.Command, args []string, env map[string]string) (*config.Settings, error) {
	fs := flag.NewFlagSet(string(command), flag.ContinueOnError)
	loader := config.Bind(fs, command)
	if err := fs.Parse(args); err != nil {
		return nil, err
	}
	return loader.Load(func(name string) string { return env[name] })
}

// loadedKeys loads the settings, and returns what is in force as key=value.
func loadedKeys(command config.Command, args []string, env map[string]string) ([]string, error) {
	settings, err := loadSettings(command, args, env)
	if err != nil {
		return nil, err
	}
	if len(args) == 0 { // otherwise the test's own file would show as a change
		return append(keysInForce(settings), "config="+settings.File), nil
	}
	return keysInForce(settings), nil
}

// Each flag, key and variable has to put the same values in force.
func TestCompatibleSettings(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	samples, seen := settingSamples(s), observed{}
	for _, command := range []config.Command{config.Agent, config.Cleanup, config.Doctor, config.Client} {
		defaults, err := loadedKeys(command, nil, nil)
		if err != nil {
			t.Fatal(err)
		}
		for _, pair := range defaults {
			seen.add("default %s", pair)
		}
		observe := func(how string, args []string, env map[string]string) {
			pairs, err := loadedKeys(command, args, env)
			if err != nil {
				t.Errorf("%s with %s: %v", command, how, err)
			}
			for _, pair := range pairs {
				if !slices.Contains(defaults, pair) {
					seen.add("%s with %s has %s", command, how, strings.ReplaceAll(pair, s.Dir, "DIR"))
				}
			}
		}
		fs := flag.NewFlagSet(string(command), flag.ContinueOnError)
		config.Bind(fs, command)
		fs.VisitAll(func(f *flag.Flag) {
			i := slices.IndexFunc(samples, func(sample settingSample) bool { return sample.name == f.Name })
			if i < 0 {
				if *recordRelease != "" && f.Name != "config" {
					t.Errorf("add -%s to settingSamples, so that it is recorded", f.Name)
				}
				return
			}
			sample, key := samples[i], strings.ReplaceAll(f.Name, "-", "_")
			with := func(arg string) []string { return append([]string{arg}, sample.needs...) }
			observe("flag -"+f.Name, with("-"+f.Name+"="+sample.value), nil)
			observe("HCL key "+key, with("-config="+s.WriteFile("regkeep.hcl", fmt.Sprintf("%s = %q", key, sample.value))), nil)
			observe("JSON key "+key, with("-config="+s.WriteFile("regkeep.json", fmt.Sprintf("{%q: %q}", key, sample.value))), nil)
			if sample.variable == "CONSUL_HTTP_SSL_VERIFY" {
				sample.value = "false"
			}
			if sample.variable != "" {
				observe("variable "+sample.variable, sample.needs, map[string]string{sample.variable: sample.value})
			}
		})
	}
	observeTokenBlocks(t, s, seen)
	observeCredentialVariables(s, seen)
	seen.coversRecord(t, "settings.txt")
}

// observeTokenBlocks sees what each key of a block puts in force, in HCL and in JSON.
func observeTokenBlocks(t *testing.T, s *cluster.Sandbox, seen observed) {
	for _, keys := range []object{
		{"token_file": "/token", "services_dir": "/services", "gateway_key_file": "/key",
			"adopt_services": []string{"web-*"}},
		{"consul_login_method": "machines", "consul_bearer_token_file": "/jwt",
			"agent_slots": []string{"agent", "dns"}},
		{
			"vault_creds": "consul/creds/team", "rotate_every": "7m", "overlap": "8s",
			"token_sink": "/sink", "token_sink_group": "100", "token_sink_template": "TOKEN={token}",
			"on_rotate": "true",
		},
		{"vault_creds": "consul/creds/svc-{service}", "adopt_services": []string{"*"}, "extend_workloads": true},
	} {
		names, lines, pairs := slices.Sorted(maps.Keys(keys)), "", []string{}
		for _, name := range names {
			value, _ := json.Marshal(keys[name]) // Strings, lists and booleans cannot fail.
			lines, pairs = lines+fmt.Sprintf("%s = %s\n", name, value),
				append(pairs, fmt.Sprintf("%q: %s", name, value))
		}
		for file, text := range map[string]string{
			"block.hcl":  "token \"team\" {\n" + lines + "}\n",
			"block.json": `{"token": {"team": {` + strings.Join(pairs, ", ") + "}}}",
		} {
			settings, err := loadSettings(config.Agent, []string{
				"-config=" + s.WriteFile(file, text), "-cleanup-token-file=/cleanup", "-consul-data-dir=" + s.Dir,
				"-gateway=127.0.0.1:8599",
				"-gateway-key-file=/other-key", "-token-file=/other-token", "-nomad-addr=http://nomad.test",
				"-vault-addr=https://vault.test", "-vault-token-file=/vault-token",
			}, nil)
			if err != nil {
				t.Fatalf("%s: %v", text, err)
			}
			for _, pair := range asLines(blockInForce(settings.Tokens()[0])) {
				seen.add("%s with %s has %s", file, names[0]+" and "+names[len(names)-1], pair)
			}
		}
	}
}

// observeCredentialVariables sees which header carries each variable that has no flag.
func observeCredentialVariables(s *cluster.Sandbox, seen observed) {
	server := s.StartProxy("http://" + s.ClaimHost() + ":1")
	server.Answer("", http.StatusForbidden, "Permission denied")
	env := []string{
		"CONSUL_HTTP_TOKEN=" + cluster.UUID(), "VAULT_TOKEN=" + cluster.UUID(), "CONSUL_HTTP_AUTH=consul:" + cluster.UUID(),
	}
	server.Answer("/v1/acl/token/self", http.StatusOK, "{}")
	s.StartRegkeep(env, "cleanup", "-consul-addr", server.URL).Result()
	s.StartRegkeep(env, "cleanup", "-consul-addr", server.URL, "-vault-addr", server.URL, "-vault-creds", "consul/creds/web").Result()
	observeCredentials(seen, env, server)
}

func observeCredentials(seen observed, env []string, server *cluster.Proxy) {
	for _, request := range server.Requests("") {
		user, password, _ := (&http.Request{Header: request.Header}).BasicAuth()
		for _, setting := range env {
			name, value, _ := strings.Cut(setting, "=")
			if value == user+":"+password {
				seen.add("variable %s is sent as basic authentication", name)
			}
			for header, values := range request.Header {
				if slices.Contains(values, value) {
					seen.add("variable %s is sent in %s", name, header)
				}
			}
		}
	}
}

func TestCompatibleCommandLine(t *testing.T) {
	t.Parallel()
	s, seen := cluster.NewSandbox(t), observed{}
	for _, command := range regexp.MustCompile(`(?m)^  ([a-z-]+)  `).FindAllStringSubmatch(s.Regkeep("-h").Stdout, -1) {
		_, flags, _ := strings.Cut(s.Regkeep(command[1], "-h").Stdout, "\nFlags:\n")
		seen.add("%s is a command", command[1])
		for _, option := range regexp.MustCompile(`(?m)^  (-[a-z-]+)( \S)?`).FindAllStringSubmatch(flags, -1) {
			if option[2] == "" {
				seen.add("%s %s is a switch", command[1], option[1])
			} else {
				seen.add("%s %s takes a value", command[1], option[1])
			}
		}
	}
	for _, shell := range []string{"bash", "zsh", "fish"} {
		if result := s.Regkeep("completion", shell); result.Code == 0 && strings.Contains(result.Stdout, "_regkeep") {
			seen.add("completion %s prints a script", shell)
		}
	}
	observeInit(s, seen)
	observeInitForNames(s, seen)
	seen.coversRecord(t, "commands.txt")
}

// observeInit sees which flags change which of the files that init prints.
func observeInit(s *cluster.Sandbox, seen observed) {
	const job = "bin user datacenter namespace consul-addr consul-data-dir vault-addr vault-creds cleanup-vault-creds vault-policy vault-role"
	documents := map[string]string{
		"config":  "state-dir consul-addr consul-data-dir token-file cleanup-token-file vault-addr vault-creds cleanup-vault-creds token-sink nomad-addr http",
		"systemd": "bin user config state-dir token-sink", "systemd-socket": "gateway user",
		"nomad": job + " state-dir http", "nomad-cleanup": job + " cron", "alerts": "prometheus-job",
		"policy-registration": "node node-checks", "policy-cleanup": "node", "policy-vault": "vault-creds cleanup-vault-creds", "policy-nomad": "",
	}
	for document, flags := range documents {
		plain := s.Regkeep("init", document)
		if plain.Code == 0 && plain.Stdout != "" {
			seen.add("init %s prints a file", document)
		}
		for name := range strings.FieldsSeq(flags) {
			args := []string{"init", document, "-" + name + "=" + initSample(name)}
			if name == "cleanup-vault-creds" && document == "nomad" {
				args = append(args, "-vault-creds=consul/creds/regkeep")
			}
			if result := s.Regkeep(args...); result.Code == 0 && result.Stdout != plain.Stdout {
				seen.add("init %s -%s changes the file", document, name)
			}
		}
	}
}

// observeInitForNames covers the files that need flags, or a configuration with token blocks.
func observeInitForNames(s *cluster.Sandbox, seen observed) {
	file := s.WriteFile("regkeep.hcl", printedForConfig)
	for _, command := range []string{
		"systemd-tokens -config FILE", "systemd-consul -bin /bin/regkeep -state-dir /state",
		"nomad -consul-login-method machines -fleet-prefix fleet", "nomad-cleanup -consul-login-method machines",
		"consul-login -consul-login-method machines -nomad-addr https://nomad.test -namespace team -fleet-prefix fleet",
		"vault-roles -config FILE -name services -service web -consul-data-dir /data",
		"policy-cleanup -agent-slots -fleet-prefix fleet", "policy-cleanup -config FILE",
		"policy-fleet -fleet-prefix fleet",
		"policy-token -service web -node sample -node-checks", "policy-token -config FILE -name payments",
		"policy-vault -config FILE",
	} {
		result := s.Regkeep(strings.Fields("init " + strings.Replace(command, "FILE", file, 1))...)
		if result.Code == 0 && result.Stdout != "" {
			seen.add("init %s prints a file", command)
		}
	}
}

func initSample(name string) string {
	switch name {
	case "user", "datacenter", "namespace", "vault-policy", "vault-role", "prometheus-job", "node":
		return "sample"
	case "consul-addr", "vault-addr", "nomad-addr":
		return "https://sample.test"
	case "vault-creds", "cleanup-vault-creds":
		return "consul/creds/sample"
	case "http", "gateway":
		return "127.0.0.1:9999"
	case "cron":
		return "5 4 * * *"
	case "node-checks":
		return "true"
	}
	return "/srv/sample/path"
}
