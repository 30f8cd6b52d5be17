package tokens

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// withCommand sets a command that notes what the sink holds, and fails loudly
// while the file "broken" exists.
func (r *rig) withCommand() {
	r.sink = r.path("sink")
	r.opts.OnRotate = "cd '" + r.dir + "'; cat sink; test ! -e broken && cat sink >>seen"
}

func TestCommandRunsOncePerToken(t *testing.T) {
	rigged(t, func(r *rig) {
		r.withCommand()
		write(r.t, r.sink, "stale")
		must(r.t, os.Chmod(r.sink, 0o644))
		r.start()
		want := r.rotate(false).Reveal() + r.State().Current.Reveal()
		check := untouched(r.t, r.sink)
		r.start()
		r.pass(time.Minute)
		check()
		if read(r.t, r.path("seen")) != want {
			r.t.Fatal("the command did not see each token exactly once")
		}
		if info, err := os.Stat(r.sink); err != nil || info.Mode().Perm() != 0o600 {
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
		r.wantProblems(problem.OnRotate)
		r.wantAlive(old, true, "while the command fails")
		must(r.t, os.Remove(r.path("broken")))
		r.pass(91 * time.Second)
		r.wantProblems()
		r.wantAlive(old, false, "after the command succeeded")
	})
}

func TestUnwritableSinkKeepsTheOldToken(t *testing.T) {
	rigged(t, func(r *rig) {
		r.sink = r.path("missing/sink")
		r.start()
		old := r.rotate(true)
		r.releaseAll()
		r.pass(time.Minute)
		r.wantProblems(problem.TokenSink)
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
		if read(r.t, r.sink) != old.Reveal() || read(r.t, r.path("seen")) != old.Reveal() {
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

// memorySink is a second kind of Sink, which cannot tell what it holds.
type memorySink struct {
	mu     sync.Mutex
	token  secret.Token
	broken bool
}

func (*memorySink) Name() string { return "the test's sink" }

func (s *memorySink) Put(_ context.Context, token secret.Token) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.broken {
		return errors.New("it refused\n" + token.Reveal())
	}
	s.token = token
	return nil
}

func (s *memorySink) setBroken(broken bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.broken = broken
}

func (s *memorySink) has(token secret.Token) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.token == token
}

func TestTheCommandAndTheRevocationWaitForEverySink(t *testing.T) {
	rigged(t, func(r *rig) {
		failing, working := &memorySink{}, &memorySink{}
		r.withCommand()
		r.opts.Sinks = []Sink{failing, working}
		r.start()
		failing.setBroken(true)
		old := r.rotate(true)
		current := r.State().Current
		r.releaseAll()
		r.pass(time.Minute)
		r.wantProblems(problem.TokenSink)
		r.wantAlive(old, true, "while one sink fails")
		if got, want := r.State().Problems[0].Message, "cannot write the token to the test's sink: it refused [redacted] (the old token is kept until then)"; got != want {
			r.t.Errorf("the problem is %q, want %q", got, want)
		}
		if !working.has(current) || read(r.t, r.sink) != current.Reveal() {
			r.t.Error("one sink held up the others")
		}
		if read(r.t, r.path("seen")) != old.Reveal() {
			r.t.Error("the command ran before every sink had the token")
		}

		failing.setBroken(false)
		r.pass(16 * time.Second)
		r.wantProblems()
		r.wantAlive(old, false, "after every sink has the new token")
		if !failing.has(current) || read(r.t, r.path("seen")) != old.Reveal()+current.Reveal() {
			r.t.Error("the sink or the command did not get the new token")
		}
	})
}

func TestARestartFillsTheSinksButOnlyALostFileRerunsTheCommand(t *testing.T) {
	rigged(t, func(r *rig) {
		r.withCommand()
		r.start()
		current := r.State().Current
		added := &memorySink{}
		r.opts.Sinks = []Sink{added}
		r.start()
		if !added.has(current) || read(r.t, r.path("seen")) != current.Reveal() {
			r.t.Fatal("want the sink filled, and the command not run again")
		}
		must(r.t, os.Remove(r.sink))
		r.start()
		if read(r.t, r.path("seen")) != strings.Repeat(current.Reveal(), 2) {
			r.t.Fatal("the command did not run again for a lost file")
		}
	})
}

// hangingSink answers only when its time is up.
type hangingSink struct{}

func (hangingSink) Name() string { return "a sink that hangs" }

func (hangingSink) Put(ctx context.Context, _ secret.Token) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestAHangingSinkDoesNotStopRenewals(t *testing.T) {
	rigged(t, func(r *rig) {
		r.leaseMax, r.opts.Sinks = year, []Sink{hangingSink{}}
		r.start()
		r.live(2*time.Hour, time.Minute)
		r.wantProblems(problem.TokenSink)
	})
}

// useSlowCommand sets a command that takes a minute, and returns the count of its starts.
func (r *rig) useSlowCommand() *atomic.Int32 {
	starts := new(atomic.Int32)
	r.sink, r.opts.OnRotate = r.path("sink"), "slow"
	r.command = func(ctx context.Context) error {
		starts.Add(1)
		wait.Sleep(ctx, time.Minute)
		return ctx.Err()
	}
	return starts
}

func TestATokenThatDiesDuringASlowCommandLeavesTheSinksAtOnce(t *testing.T) {
	rigged(t, func(r *rig) {
		slot, starts := &memorySink{}, r.useSlowCommand()
		r.opts.Sinks = []Sink{slot}
		r.start()
		r.wantProblems()
		r.kill(r.State().Current)
		r.Suspect()
		r.pass(time.Second)
		current := r.State().Current
		if !r.alive(current) || read(t, r.sink) != current.Reveal() || !slot.has(current) || starts.Load() != 1 {
			t.Errorf("a sink has the dead token, or the command has started %d times", starts.Load())
		}
		for range 11 { // the rest of that run, and the one for the new token
			r.releaseAll()
			r.wantProblems(problem.OnRotate)
			r.pass(10 * time.Second)
		}
		r.pass(10 * time.Second)
		r.wantProblems()
		if starts.Load() != 2 {
			t.Errorf("the command has started %d times", starts.Load())
		}
	})
}

func TestASinkThatIsLostDuringASlowCommandIsWrittenAgain(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useSlowCommand()
		r.start()
		must(t, os.Remove(r.sink))
		r.CheckSinks()
		r.pass(time.Second)
		if read(t, r.sink) != r.State().Current.Reveal() {
			t.Error("the sink has another token")
		}
	})
}

func TestNoTokenThatASlowCommandMayHaveReadIsRevoked(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useSlowCommand()
		r.start()
		var replaced []secret.Token
		for range maxRetiring + 2 {
			replaced = append(replaced, r.rotate(true))
			r.releaseAll()
		}
		for _, token := range replaced {
			r.wantAlive(token, true, "while the command runs")
		}
		r.pass(2 * time.Minute)
		for _, token := range replaced {
			r.wantAlive(token, false, "after the run for the last token")
		}
	})
}
