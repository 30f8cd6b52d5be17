package tokens

import (
	"os"
	"strings"
	"testing"
	"time"

	"regkeep/tokens/secret"
)

// withCommand sets a command that notes what the sink holds, and fails loudly
// while the file "broken" exists.
func (r *rig) withCommand() {
	r.opts.Sink = r.path("sink")
	r.opts.OnRotate = "cd '" + r.dir + "'; cat sink; test ! -e broken && cat sink >>seen"
}

func TestCommandRunsOncePerToken(t *testing.T) {
	rigged(t, func(r *rig) {
		r.withCommand()
		write(r.t, r.opts.Sink, "stale")
		must(r.t, os.Chmod(r.opts.Sink, 0o644))
		r.start()
		want := r.rotate(false).Reveal() + r.State().Current.Reveal()
		check := untouched(r.t, r.opts.Sink)
		r.start()
		r.pass(time.Minute)
		check()
		if read(r.t, r.path("seen")) != want {
			r.t.Fatal("the command did not see each token exactly once")
		}
		if info, err := os.Stat(r.opts.Sink); err != nil || info.Mode().Perm() != 0o600 {
			r.t.Fatalf("sink: %v, %v", info, err)
		}
	})
}

func TestFailingCommandKeepsTheOldTokenAcrossARestart(t *testing.T) {
	rigged(t, func(r *rig) {
		r.withCommand()
		r.start()
		write(r.t, r.path("broken"), "")
		old := r.rotate(true)
		for range maxRetiring + 1 {
			r.rotate(true)
			r.releaseAll()
		}
		r.start()
		r.releaseAll()
		r.pass(2 * time.Minute)
		r.wantProblems(codeCommand)
		r.wantAlive(old, true, "while the command fails")
		must(r.t, os.Remove(r.path("broken")))
		r.pass(91 * time.Second)
		r.wantProblems()
		r.wantAlive(old, false, "after the command succeeded")
	})
}

func TestUnwritableSinkKeepsTheOldToken(t *testing.T) {
	rigged(t, func(r *rig) {
		r.opts.Sink = r.path("missing/sink")
		r.start()
		old := r.rotate(true)
		r.releaseAll()
		r.pass(time.Minute)
		r.wantProblems(codeSink)
		r.wantAlive(old, true, "while the sink fails")
		must(r.t, os.Mkdir(r.path("missing"), 0o700))
		r.pass(16 * time.Second)
		r.wantAlive(old, false, "after the sink was written")
	})
}

func TestDryRunLeavesTheSinkAndItsToken(t *testing.T) {
	rigged(t, func(r *rig) {
		r.withCommand()
		r.start()
		r.opts.DryRun = true
		r.start()
		old := r.rotate(true)
		r.releaseAll()
		r.pass(5 * time.Minute)
		r.wantAlive(old, true, "the sink's token")
		if read(r.t, r.opts.Sink) != old.Reveal() || read(r.t, r.path("seen")) != old.Reveal() {
			r.t.Fatal("a dry run wrote the sink or ran the command")
		}
	})
}

func TestRunCommand(t *testing.T) {
	t.Setenv("OTHER_TOKEN", "SECRET-env")
	t.Setenv("NOTIFY_SOCKET", "SECRET-socket")
	for _, c := range []struct {
		command string
		limit   time.Duration
		want    string
	}{
		{"echo SECRET-held $OTHER_TOKEN $NOTIFY_SOCKET; echo why >&2; exit 3", time.Minute, `exit status 3, with the output "[redacted] [redacted] why"`},
		{"echo 0a1b2c3d-1111-2222-3333-444455556666; false", time.Minute, `exit status 1, with the output "[redacted]"`},
		{"printf '%16378sSECRET-held' ''; false", time.Minute, "exit status 1"},
		{"sleep 60 & wait", 100 * time.Millisecond, "killed after 100ms"},
		{"sleep 1 &", time.Minute, ""},
	} {
		got := ""
		if err := runCommand(t.Context(), c.command, c.limit, []secret.Token{secret.New("SECRET-held")}); err != nil {
			got = err.Error()
		}
		if got != c.want {
			t.Errorf("%s: %s, want %s", strings.TrimSpace(c.command), got, c.want)
		}
	}
}
