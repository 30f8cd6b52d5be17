package integration

import (
	"cmp"
	"fmt"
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

// runPackageScript runs a script with the sandbox as the root, where there is no regkeep to validate
// the settings. The stand-in for systemctl shows the daemon's process ID, and lists its other calls.
func runPackageScript(s *cluster.Sandbox, script, arg, system, pid string) (calls string, result cluster.Result) {
	// Not an executable file: one that was just written may be busy while other tests fork.
	standIn := `systemctl() {
	case $* in
	is-system-running) echo ` + system + ` ;;
	*LoadState*) echo loaded ;;
	*MainPID*) echo ` + pid + ` ;;
	*) echo "$*" >>calls ;;
	esac
}`
	result = s.StartBinary("sh", []string{"DPKG_ROOT=" + s.Dir}, "-c", standIn+`; . "$0"`, script, arg).Result()
	return s.ReadFile(s.Path("calls")), result
}

func TestPackageScriptsStartNothingAndStopOnlyOnRemoval(t *testing.T) {
	t.Parallel()
	const (
		restart = "daemon-reload\ntry-restart regkeep.service\n"
		disable = "disable regkeep.socket regkeep.service\n"
		stop    = "stop regkeep.socket regkeep.service regkeep-consul-start.service\n"
	)
	for _, tc := range []struct {
		script, arg, system, pid, want string
		code                           int
	}{
		{"postinstall.sh", "configure", "running", "0", restart, 0},
		{"postinstall.sh", "2", "degraded", "0", restart, 0},
		{"postinstall.sh", "configure", "running", "42", "daemon-reload\n", 1},
		{"postinstall.sh", "2", "running", "42", "daemon-reload\n", 1},
		{"postinstall.sh", "abort-upgrade", "running", "42", "", 0},
		{"postinstall.sh", "1", "offline", "0", "", 0},
		{"preremove.sh", "upgrade", "running", "42", "", 0},
		{"preremove.sh", "1", "running", "42", "", 0},
		{"preremove.sh", "remove", "running", "42", disable + stop, 0},
		{"preremove.sh", "0", "running", "42", disable + stop, 0},
		{"preremove.sh", "remove", "offline", "0", disable, 0},
		{"postremove.sh", "purge", "running", "0", "daemon-reload\n", 0},
	} {
		calls, result := runPackageScript(cluster.NewSandbox(t), packageScript(t, tc.script), tc.arg, tc.system, tc.pid)
		if calls != tc.want || result.Code != tc.code {
			t.Errorf("%s %s on a system that is %s ran %q, want %q and exit code %d: %s",
				tc.script, tc.arg, tc.system, calls, tc.want, tc.code, result)
		}
	}
}

func TestThePackageMakesSettingsOnlyWhereThereAreNone(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	s.WriteFile("usr/share/regkeep/regkeep.hcl", "the example")
	s.WriteFile("etc/regkeep/other", "")
	settings := s.Path("etc/regkeep/regkeep.hcl")
	for _, want := range []string{"the example", "the node's own"} {
		runPackageScript(s, packageScript(t, "postinstall.sh"), "configure", "offline", "0")
		if got := s.ReadFile(settings); got != want {
			t.Errorf("the settings are %q, want %q", got, want)
		}
		s.WriteFile(settings, "the node's own")
	}
}

func TestPackageScriptsKeepAnEarlierDropInFromFailingConsul(t *testing.T) {
	t.Parallel()
	const wants = "Wants=regkeep.service\n"
	const wantsBoth = "Wants=regkeep.service regkeep-consul-start.service\n"
	for script, arg := range map[string]string{"postinstall.sh": "configure", "preremove.sh": "remove"} {
		s := cluster.NewSandbox(t)
		want := map[string]string{}
		for i, tc := range []struct{ before, after string }{
			{
				wants + "ExecStartPre=/usr/bin/regkeep wait -timeout 1m\n",
				wantsBoth + "ExecStartPre=-/usr/bin/regkeep wait -timeout 1m\n",
			},
			{`ExecStartPre="/opt/a b/regkeep" wait`, `ExecStartPre=-"/opt/a b/regkeep" wait`},
			{before: s.Init("systemd-consul")},
			{before: wants + "ExecStartPre=/usr/bin/other wait\nExecStartPre=/usr/bin/regkeep status\n"},
		} {
			path := s.WriteFile(fmt.Sprintf("etc/systemd/system/consul.service.d/%d.conf", i), tc.before)
			want[path] = cmp.Or(tc.after, tc.before)
		}

		for range 2 {
			runPackageScript(s, packageScript(t, script), arg, "offline", "0")
		}

		for path, content := range want {
			if got := s.ReadFile(path); got != content {
				t.Errorf("%s left %q, want %q", script, got, content)
			}
		}
	}
}
