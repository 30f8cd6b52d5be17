package cluster

import (
	"fmt"
	"slices"
	"strings"
)

// Command is a run of the regkeep binary. When the test ends, all that it
// printed is searched for secrets and for reports from the race detector.
type Command struct {
	*Process
	stdout, stderr string
}

// Result is the outcome of a command.
type Result struct {
	Code           int
	Stdout, Stderr string
}

func (r Result) String() string {
	return fmt.Sprintf("exit code %d\nstdout: %s\nstderr: %s", r.Code, r.Stdout, r.Stderr)
}

// Regkeep runs the binary to its end.
func (s *Sandbox) Regkeep(args ...string) Result {
	s.t.Helper()
	return s.StartRegkeep(nil, args...).Result()
}

// Init returns what `regkeep init` prints, and expects success.
func (s *Sandbox) Init(what string, flags ...string) string {
	s.t.Helper()
	result := s.Regkeep(append([]string{"init", what}, flags...)...)
	if result.Code != 0 || result.Stderr != "" {
		s.t.Fatalf("regkeep init %s %q: %s", what, flags, result)
	}
	return result.Stdout
}

// StartRegkeep starts the binary, which is built once per run. env holds extra NAME=value settings.
func (s *Sandbox) StartRegkeep(env []string, args ...string) *Command {
	s.t.Helper()
	// The other commands are run thousands of times, do one thing at a time, and start three
	// times as fast without the race detector.
	find := plainBinary
	if len(args) > 0 && slices.Contains([]string{"agent", "cleanup", "setup"}, args[0]) {
		find = s.regkeepBinary
	}
	binary, err := find()
	s.must(err)
	return s.StartBinary(binary, env, args...)
}

// StartBinary is [Sandbox.StartRegkeep] for another program, or a regkeep that was built some other way.
func (s *Sandbox) StartBinary(binary string, env []string, args ...string) *Command {
	s.t.Helper()
	name := s.unique("regkeep")
	stdout, stderr := s.openLog(name+".stdout"), s.openLog(name+".stderr")
	defer stdout.Close()
	defer stderr.Close()
	s.mu.Lock()
	s.outputs = append(s.outputs, stdout.Name(), stderr.Name())
	s.mu.Unlock()

	cmd := s.command(binary, args...)
	cmd.Env = append(cmd.Env, env...)
	cmd.Stdout, cmd.Stderr = stdout, stderr
	return &Command{Process: s.spawn(cmd), stdout: stdout.Name(), stderr: stderr.Name()}
}

// Stderr returns what the command has logged so far.
func (c *Command) Stderr() string { return c.s.ReadFile(c.stderr) }

// Result waits for the command to end.
func (c *Command) Result() Result {
	c.s.t.Helper()
	code := c.Wait()
	return Result{Code: code, Stdout: c.s.ReadFile(c.stdout), Stderr: c.Stderr()}
}

// WantOneMessage expects the exit code, no results, and one line on stderr that has the mention.
func (r Result) WantOneMessage(t TB, code int, mention string) {
	t.Helper()
	// Whose data directory it is shows only after the daemon has logged its start.
	started := func(line string) bool { return strings.Contains(line, " [INFO] ") }
	message := strings.TrimSpace(strings.Join(slices.DeleteFunc(strings.Split(r.Stderr, "\n"), started), "\n"))
	oneLine := message != "" && !strings.Contains(message, "\n")
	if r.Code != code || r.Stdout != "" || !oneLine || !strings.Contains(message, mention) {
		t.Errorf("want exit code %d and one line on stderr with %q, got %s", code, mention, r)
	}
}
