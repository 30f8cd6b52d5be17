package main

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestHelpAndVersionKeepTheirSpellings(t *testing.T) {
	t.Parallel()
	for want, lines := range map[string][]string{
		"Usage: regkeep COMMAND":    {"-h", "--help", "-help", "help", "h"},
		"Examples:\n  regkeep undo": {"undo -h", "undo --help", "help undo", "-h undo", "undo web-1 -h", "undo -h -bad"},
		"\n  -state-dir DIR\n":      {"status -h"},
		"\n  -gc\n":                 {"agent -h"},
		"(default 1m0s)":            {"wait -h"},
		"Usage: regkeep cleanup":    {"help cleanup -splay=-1s -h=false -node"},
		"\n  -gateway ADDR\n":       {"init -h", "init systemd-socket -h"},
		"regkeep dev (":             {"version", "-v", "--version", "version --", "version -json=false"},
		`"platform"`:                {"version -json", "version --json=true", "-version -json"},
	} {
		for _, line := range lines {
			code, stdout, stderr := runPrinting(t, strings.Fields(line)...)
			if code != exitOK || stderr != "" || !strings.Contains(stdout, want) {
				t.Errorf("%s: want %q, got exit code %d: %s%s", line, want, code, stdout, stderr)
			}
		}
	}
}

func TestBadUsageGivesOneLine(t *testing.T) {
	t.Parallel()
	cases := map[string]string{
		"":                                  "give one of agent, audit,",
		"stattus":                           `no "stattus"`,
		"help stattus":                      `no "stattus"`,
		"init":                              "give one of config, systemd,",
		"completion pwsh":                   "give one of bash, zsh, fish",
		"completion bash zsh":               `unexpected argument "zsh"`,
		"status help":                       `unexpected argument "help"`,
		"validate -gc false":                `unexpected argument "false"`,
		"version -- -json":                  `unexpected argument "-json"`,
		"undo a b":                          `unexpected argument "b"`,
		"undo a -from x -from y":            "give one value",
		"rotate -name=":                     "give one value",
		"wait -timeout 0":                   "must be positive",
		"wait -timeout":                     "needs an argument",
		"validate -gc=maybe":                "give true or false",
		"validate --gc=":                    "-gc: its value is empty",
		"cleanup -splay=-1s -apply=":        "-apply: its value is empty",
		"init -agent-slots= policy-cleanup": "-agent-slots: its value is empty",
	}
	for _, cmd := range rootCommand(console{}).Commands {
		cases[cmd.Name+" -no-such-flag"] = "-no-such-flag; see regkeep " + cmd.Name + " -h"
	}
	for _, name := range []string{"completion", "completion zsh", "init config"} {
		cases[name+" -no-such-flag"] = "-no-such-flag; see regkeep " + name + " -h"
	}
	for line, want := range cases {
		code, stdout, stderr := runPrinting(t, strings.Fields(line)...)
		if code != exitUsage || stdout != "" || strings.Count(stderr, "\n") != 1 || !strings.Contains(stderr, want) {
			t.Errorf("%s: want %q, got exit code %d: %s%s", line, want, code, stdout, stderr)
		}
	}
}

func TestSettingsKeepTheirSpellings(t *testing.T) {
	t.Parallel()
	loader, err := parseDaemonFlags("--state-dir", "/a=b", "-token-file=/t", "-gc=false\r", "--dry-run",
		"-on-rotate", "-a,b", "-exclude", "a", "--exclude=b", "--")
	if err != nil {
		t.Fatal(err)
	}
	s, err := loader.LoadAnywhere(func(string) string { return "" })
	if err != nil {
		t.Fatal(err)
	}
	if s.StateDir != "/a=b" || s.GC || !s.DryRun || s.Tokens()[0].OnRotate != "-a,b" {
		t.Errorf("got %+v", s)
	}
	if !slices.Equal(s.Rules.Exclude, []string{"a", "b"}) {
		t.Errorf("got the exclusions %q", s.Rules.Exclude)
	}
	_, policy, _ := runPrinting(t, "init", "policy-token", "-service", "a,b", "-service", "c")
	if !strings.Contains(policy, `service "a,b"`) || !strings.Contains(policy, `service "c"`) {
		t.Errorf("got the policy %s", policy)
	}
}

// TestMain lets a shell run this test binary as regkeep, by a link of that name.
func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "regkeep" {
		main()
	}
	os.Exit(m.Run())
}

// inBash runs a script that has regkeep on its path, and returns all that it prints.
func inBash(t *testing.T, script string, args ...string) string {
	t.Helper()
	dir := t.TempDir()
	self, err := os.Executable()
	if err := cmp.Or(err, os.Symlink(self, filepath.Join(dir, "regkeep"))); err != nil {
		t.Fatal(err)
	}
	bash := exec.CommandContext(t.Context(), "bash", append([]string{"-c", script, "bash"}, args...)...)
	bash.Dir, bash.Env = dir, append(os.Environ(), "PATH="+dir+":"+os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0")
	out, err := bash.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return string(out)
}

func TestTheLibraryTracesNothing(t *testing.T) {
	t.Parallel()
	if out := inBash(t, "URFAVE_CLI_TRACING=on regkeep version"); strings.Count(out, "\n") != 1 {
		t.Errorf("got %.300s", out)
	}
}

func TestBashCompletes(t *testing.T) {
	t.Parallel()
	_, script, _ := runPrinting(t, "completion", "bash")
	script += `COMP_WORDS=(regkeep "$@") COMP_CWORD=$#; _regkeep; echo "${COMPREPLY[@]}"; [ ! -e ran ] || echo ran`
	for typed, want := range map[string]string{
		"ro":                          "rotate",
		"help ro":                     "rotate",
		"completion ":                 "bash zsh fish",
		"init systemd-c":              "systemd-consul systemd-consul-start",
		"init -node-checks policy-r":  "policy-registration",
		"init systemd-socket -":       "-user -gateway -gateway-grpc -help",
		"agent -token-f":              "-token-file",
		"agent -overlap ":             "",
		"cleanup --ap":                "--apply",
		"version $(>ran) -j":          "-json",
		"version -json # comment -he": "-help",
	} {
		if got := strings.TrimSpace(inBash(t, script, strings.Split(typed, " ")...)); got != want {
			t.Errorf("regkeep %s: got %q, want %q", typed, got, want)
		}
	}
}

func TestCompletingNeverRunsTheCommand(t *testing.T) {
	t.Parallel()
	// If it ran, this command would refuse its -splay.
	const start = "cleanup -splay=-1s -apply"
	for _, line := range []string{start, start + " --", start + " -- a", start + " -node", "-- " + start} {
		code, _, stderr := runPrinting(t, strings.Fields(line+" --generate-shell-completion")...)
		if code != exitOK || stderr != "" {
			t.Errorf("%s: exit code %d: %s", line, code, stderr)
		}
	}
}
