package tokens

import (
	"context"
	"fmt"
	"os"
	"time"

	"regkeep/tokens/secret"
)

// handover is the progress of telling others about the current token: first
// the sink, then the command.
type handover struct {
	retry
	done    time.Time // zero until both have succeeded
	running *commandRun
}

type commandRun struct {
	token secret.Fingerprint
	ended chan struct{}
	err   error
}

// restart is for a new token. A command that is running is left to finish:
// cutting a restart of Nomad short would be worse than waiting for it.
func (h *handover) restart() { *h = handover{running: h.running} }

// firstRun reports whether the command is running and has not failed for this token.
func (h *handover) firstRun() bool { return h.running != nil && h.waits == nil }

func (k *Keeper) announces() bool { return k.opts.Sink != "" || k.opts.OnRotate != "" }

// handedOver returns since when the sink's reader can do without a retiring
// token, or false while it cannot.
func (k *Keeper) handedOver(h *held) (time.Time, bool) {
	switch {
	case !k.announces() || tokenless(k.opts.Source):
		return time.Time{}, true
	case k.opts.DryRun:
		// An earlier real run may have handed it to a reader that still has it.
		return time.Time{}, h.fingerprint() != k.ring.Announced
	}
	return k.handover.done, !k.handover.done.IsZero()
}

func (k *Keeper) handOver(ctx context.Context) {
	h, c := &k.handover, k.ring.Current
	if h.running != nil {
		select {
		case <-h.running.ended:
			k.commandEnded()
		default:
			return
		}
	}
	if c == nil || c.Dead || k.checks.denied || !k.announces() || k.opts.DryRun || !h.done.IsZero() || !k.alarm.due(h.at) {
		return
	}

	if k.opts.Sink != "" && !sinkHolds(k.opts.Sink, c.Token.Token) {
		if k.ring.Announced == c.fingerprint() {
			// The sink was lost, so its reader may have started without the token.
			k.ring.Announced = ""
			k.save()
		}
		removeLeftovers(k.opts.Sink)
		if err := writePrivate(k.opts.Sink, []byte(c.Token.Reveal())); err != nil {
			h.failed(localPace())
			k.troubles.set("sink", codeSink, fmt.Sprintf("cannot write the token to %s: %v; make its directory writable for this user (the old token is kept until then)", k.opts.Sink, err))
			return
		}
	}
	k.troubles.clear("sink")
	if k.opts.OnRotate == "" || k.ring.Announced == c.fingerprint() {
		k.ring.Announced, h.done = c.fingerprint(), time.Now()
		k.troubles.clear("command")
		return
	}

	run := &commandRun{token: c.fingerprint(), ended: make(chan struct{})}
	h.running = run
	secrets := append(k.opts.Store.Tokens(), k.login.Token.Token)
	go func() {
		run.err = runCommand(ctx, k.opts.OnRotate, commandTimeout, secrets)
		close(run.ended)
		k.wake.send()
	}()
}

func (k *Keeper) commandEnded() {
	h := &k.handover
	run := h.running
	h.running = nil
	if run.err != nil {
		h.failed(commandPace())
		k.troubles.set("command", codeCommand, fmt.Sprintf("the -on-rotate command failed: %v; fix it (it is retried, and the old token is kept until it succeeds)", run.err))
		return
	}
	k.ring.Announced = run.token
	k.record("on-rotate", run.token, "the command succeeded")
}

// awaitCommand is for the way out, when the command has been told to stop. If
// it had succeeded by then, a restart must not run it again.
func (k *Keeper) awaitCommand() {
	if run := k.handover.running; run != nil {
		<-run.ended
		if run.err == nil {
			k.commandEnded()
		}
	}
}

func sinkHolds(path string, token secret.Token) bool {
	have, err := secret.ReadFile(path)
	if err != nil || have != token {
		return false
	}
	if info, err := os.Stat(path); err == nil && info.Mode().Perm() != 0o600 {
		return os.Chmod(path, 0o600) == nil
	}
	return true
}
