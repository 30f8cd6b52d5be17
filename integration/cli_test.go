package integration

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

func wantOneMessage(t *testing.T, result cluster.Result, code int, mention string) {
	t.Helper()
	// Whose data directory it is shows only after the daemon has logged its start.
	lines := slices.DeleteFunc(strings.Split(result.Stderr, "\n"), func(line string) bool { return strings.Contains(line, " [INFO] ") })
	message := strings.TrimSpace(strings.Join(lines, "\n"))
	if result.Code != code || result.Stdout != "" || strings.Contains(message, "\n") || message == "" || !strings.Contains(message, mention) {
		t.Errorf("want exit code %d and one line on stderr with %q, got %s", code, mention, result)
	}
}

func TestBadSettingGivesOneMessage(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	file := n.WriteFile("a-file", "text")
	for _, tc := range []struct {
		name, flag, value string
		mention           string // the flag, if empty
	}{
		{name: "unknown flag", flag: "-token-fil", value: "x"},
		{name: "bad duration", flag: "-overlap", value: "soon"},
		{name: "bad log level", flag: "-log-level", value: "loud"},
		{name: "two token sources", flag: "-vault-creds", value: "consul/creds/web"},
		{name: "missing config", flag: "-config", value: n.Path("absent.hcl"), mention: "absent.hcl"},
		{name: "unknown HCL key", flag: "-config", value: n.WriteFile("typo.hcl", `token_fil = "x"`), mention: "token_fil"},
		{name: "unknown JSON key", flag: "-config", value: n.WriteFile("typo.json", `{"token_fil": "x"}`), mention: "token_fil"},
		{name: "malformed Consul address", flag: "-consul-addr", value: "http://[::1"},
		{name: "unknown scheme", flag: "-consul-addr", value: "ftp://" + n.Agent.Host + ":18500"},
		{name: "data directory is a file", flag: "-consul-data-dir", value: file},
		{name: "another agent's data directory", flag: "-consul-data-dir", value: n.Servers[0].DataDir},
		{name: "state directory below a file", flag: "-state-dir", value: file + "/state"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			s := cluster.NewSandbox(t)
			s.Secret("the registration token", n.token.Secret)
			flags := map[string]string{
				"-state-dir": s.Path("state"), "-token-file": n.tokenFile,
				"-consul-addr": n.Agent.URL, "-consul-data-dir": n.Agent.DataDir,
			}
			flags[tc.flag] = tc.value
			args := []string{"agent"}
			for _, flag := range slices.Sorted(maps.Keys(flags)) {
				args = append(args, flag, flags[flag])
			}
			// Should the setting be accepted, a Vault is looked for only at this test's own address.
			env := []string{"VAULT_ADDR=http://" + s.ClaimHost() + ":1"}

			wantOneMessage(t, s.StartRegkeep(env, args...).Result(), 2, cmp.Or(tc.mention, tc.flag))
		})
	}
}

func TestCommandsThatNeedNoServer(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)

	wantOneMessage(t, s.Regkeep("stattus"), 2, "stattus")
	for _, command := range []string{"status", "rotate"} {
		wantOneMessage(t, s.Regkeep(command, "-state-dir", s.Dir), 1, s.Dir)
	}
	if result := s.Regkeep("version"); result.Code != 0 || !strings.Contains(result.Stdout, "regkeep") {
		t.Errorf("regkeep version: %s", result)
	}
	for _, command := range []string{"agent", "status", "log", "rotate"} {
		result := s.Regkeep(command, "-h")
		if help := result.Stdout + result.Stderr; result.Code != 0 || !strings.Contains(help, "regkeep "+command) || !strings.Contains(help, "-state-dir") {
			t.Errorf("regkeep %s -h: %s", command, result)
		}
	}
}

func TestWaitsForAnUnreachableAgent(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.Stop()
	d := n.Agent.NewDaemon(n.flags()...)
	d.ConsulAddr = n.Agent.URL

	d.Start()

	if status := d.WaitProblem("consul-agent"); status.Ready {
		t.Errorf("regkeep is ready without an agent: %+v", status)
	}
	n.Agent.Start()
	d.WaitHealthy()
}

func TestFlagBeatsConfigBeatsEnvironment(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	config := n.WriteFile("regkeep.hcl", fmt.Sprintf("token_file = %q\ngc = false\ndry_run = true\n", n.tokenFile))
	d := n.Agent.NewDaemon("--config", config, "--dry-run=false")
	d.Env = []string{"CONSUL_HTTP_TOKEN=" + n.Mint(n.policy).Secret}

	d.Start()

	if s := d.WaitReady(); s.GC || s.DryRun || s.Current("registration").Fingerprint != n.token.Fingerprint() {
		t.Errorf("want gc off, no dry run and token %s, got %+v", n.token.Fingerprint(), s)
	}
}

func TestStatusAndLogDescribeARotation(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	d := n.startDaemon()
	n.rotate()

	want := cluster.EntryStatus{Kind: "service", ID: "web-1", Name: "web", Origin: "adopted", State: "ok", InScope: true, Role: "registration", Token: n.token.Fingerprint(), Accessor: n.token.Accessor}
	s := d.WaitStatus("the entry is on the new token", func(s cluster.Status) bool { return s.Code == 0 && s.Entry("web-1") == want })
	if s.Node != n.Agent.Node || s.Datacenter != "dc1" || !strings.HasPrefix(s.ConsulVersion, n.Version.String()) || s.Current("registration").Entries != 1 {
		t.Errorf("status is %+v", s)
	}
	for _, command := range []string{"status", "log"} {
		if result := d.Run(command); result.Code != 0 || !strings.Contains(result.Stdout, "web-1") {
			t.Errorf("regkeep %s: %s", command, result)
		}
	}

	d.Stop() // The history is then read from the file.
	if moves := d.Events("move"); len(moves) != 1 || moves[0].ID != "web-1" || moves[0].Reason == "" {
		t.Errorf("the history has moves %+v, want one of web-1 with a reason", moves)
	}
}
