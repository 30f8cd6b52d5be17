package tokens

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

const (
	// commandTimeout is longer than systemd's 90 s for stopping a unit.
	commandTimeout = 2 * time.Minute
	// pipeGrace is how long output is read after the shell has gone; something
	// it started in the background may hold the pipe for ever.
	pipeGrace = 250 * time.Millisecond
	maxOutput = 16 << 10
)

// tokenShape matches Consul, Nomad and Vault tokens that regkeep never held.
var tokenShape = regexp.MustCompile(`(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b(hv)?[sbr]\.[\w.-]{20,}|\beyJ[\w.-]{20,}`)

// runCommand runs a shell command in a process group of its own, which is
// killed at the limit or when ctx ends. An error quotes the scrubbed output.
func runCommand(ctx context.Context, command string, limit time.Duration, secrets []secret.Token) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var out headBuffer
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", command)
	cmd.Stdout, cmd.Stderr = &out, &out
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = pipeGrace
	// What systemd told regkeep is not meant for its children.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(pair string) bool {
		return strings.HasPrefix(pair, "NOTIFY_SOCKET=") || strings.HasPrefix(pair, "WATCHDOG_") || strings.HasPrefix(pair, "LISTEN_")
	})

	err := cmd.Run()
	if cmd.ProcessState != nil && cmd.ProcessState.Success() {
		return nil
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = fmt.Errorf("killed after %s", limit)
	}
	if text := scrub(out.String(), secrets); text != "" {
		return fmt.Errorf("%w, with the output %q", err, text)
	}
	return err
}

func scrub(text string, secrets []secret.Token) string {
	for _, token := range secrets {
		text = token.Scrub(text)
	}
	for _, pair := range os.Environ() {
		if name, value, _ := strings.Cut(pair, "="); strings.HasSuffix(name, "_TOKEN") || strings.HasSuffix(name, "_HTTP_AUTH") {
			text = secret.New(strings.TrimSpace(value)).Scrub(text)
		}
	}
	return problem.Excerpt(tokenShape.ReplaceAllString(text, "[redacted]"))
}

// headBuffer keeps the start of what is written to it.
type headBuffer struct{ data []byte }

func (b *headBuffer) Write(p []byte) (int, error) {
	b.data = append(b.data, p[:min(len(p), maxOutput-len(b.data))]...)
	return len(p), nil
}

// String drops a last word that was cut, since half a token escapes scrubbing.
func (b *headBuffer) String() string {
	text := string(b.data)
	if len(text) == maxOutput {
		return text[:strings.LastIndexAny(text, " \t\n")+1]
	}
	return text
}
