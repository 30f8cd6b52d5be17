package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

func checkout(t *testing.T) string {
	t.Helper()
	root, err := filepath.Abs("..")
	if err != nil {
		t.Fatal(err)
	}
	return root
}

func packageScript(t *testing.T, name string) string {
	t.Helper()
	return filepath.Join(checkout(t), "cmd/regkeep/deploy/package", name)
}

// output runs a program in dir, expects success and returns what it printed.
// Neither a make nor a git hook that runs the tests passes its settings on.
func output(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir = dir
	for _, setting := range os.Environ() {
		if !strings.HasPrefix(setting, "MAKE") && !strings.HasPrefix(setting, "GIT_") {
			cmd.Env = append(cmd.Env, setting)
		}
	}
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return strings.TrimSpace(string(out))
}

func TestPackageVersions(t *testing.T) {
	t.Parallel()
	dir, script := t.TempDir(), packageScript(t, "version.sh")
	git := func(args ...string) {
		output(t, dir, "git", append([]string{"-c", "user.name=test", "-c", "user.email=test@example.com",
			"-c", "commit.gpgSign=false", "-c", "tag.gpgSign=false"}, args...)...)
	}
	want := func(pattern string) {
		t.Helper()
		version := output(t, dir, "sh", script)
		if got := version + " " + output(t, dir, "sh", script, version); !regexp.MustCompile("^" + pattern + "$").MatchString(got) {
			t.Errorf("the binary's and the package's versions are %s, want %s", got, pattern)
		}
	}

	want(`0.0.0-unknown 0.0.0~unknown`)
	git("init")
	git("commit", "--allow-empty", "-m", "one")
	git("tag", "-a", "-m", "no release", "nightly")
	want(`0.0.0-1-g\w+ 0.0.0\+1\.g\w+`)
	git("tag", "v1.2.0-rc-1")
	want(`1.2.0-rc-1 1.2.0~rc\.1`)
	git("commit", "--allow-empty", "-m", "two")
	git("tag", "v1.2.0")
	want(`1.2.0 1.2.0`)
	git("commit", "--allow-empty", "-m", "three")
	if err := os.WriteFile(filepath.Join(dir, "file"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	git("add", "file")
	want(`1.2.0-1-g\w+-dirty 1.2.0\+1\.g\w+\+dirty`)

	for _, bad := range []string{"", "main", "1.2 beta", "1_2"} {
		if out, err := exec.Command("sh", script, bad).Output(); err == nil {
			t.Errorf("%q became the package version %s", bad, out)
		}
	}
}

// The scripts find only a stand-in for systemctl, which fails at everything.
func TestPackageScriptsStartNothingAndStopOnlyOnRemoval(t *testing.T) {
	t.Parallel()
	const (
		restart = "daemon-reload\ntry-restart regkeep.service\n"
		disable = "disable regkeep.socket regkeep.service\n"
		stop    = "stop regkeep.socket regkeep.service\n"
	)
	for _, tc := range []struct{ script, arg, system, want string }{
		{"postinstall.sh", "configure", "running", restart},
		{"postinstall.sh", "2", "degraded", restart},
		{"postinstall.sh", "1", "offline", ""},
		{"preremove.sh", "upgrade", "running", ""},
		{"preremove.sh", "1", "running", ""},
		{"preremove.sh", "remove", "running", disable + stop},
		{"preremove.sh", "0", "running", disable + stop},
		{"preremove.sh", "remove", "offline", disable},
		{"postremove.sh", "purge", "running", "daemon-reload\n"},
	} {
		s := cluster.NewSandbox(t)
		// Not an executable file: one that was just written may be busy while other tests fork.
		standIn := `systemctl() { if [ "$1" = is-system-running ]; then echo ` + tc.system + `; else echo "$*" >>calls; fi; return 1; }`
		output(t, s.Dir, "sh", "-c", standIn+`; PATH=$PWD; . "$0"`, packageScript(t, tc.script), tc.arg)
		if got := s.ReadFile(s.Path("calls")); got != tc.want {
			t.Errorf("%s %s on a system that is %s ran %q, want %q", tc.script, tc.arg, tc.system, got, tc.want)
		}
	}
}
