package tokens

import (
	"context"
	"errors"
	"fmt"
	"time"

	"regkeep/tokens/internal/problems"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// sinkTimeout bounds how long one sink can delay the keeper's other work.
const sinkTimeout = 10 * time.Second

// sinkState is the progress of telling others about the current token: first
// the sinks, then the command.
type sinkState struct {
	retry   timing.Retry
	done    time.Time // zero until all have succeeded
	running *commandRun
	// obtained is set once this Keeper has made a token current. Until then it has the Store's.
	obtained bool
}

type commandRun struct {
	token secret.Fingerprint
	ended chan struct{}
	err   error
}

// restart is for a new token. A command that is running is left to finish:
// cutting a restart of Nomad short would be worse than waiting for it.
func (s *sinkState) restart() { *s = sinkState{running: s.running, obtained: true} }

// firstRun reports whether the command is running and nothing has failed for this token.
func (s *sinkState) firstRun() bool { return s.running != nil && !s.retry.HasFailed() }

// announces reports whether there is anyone to tell about a new token.
func (k *Keeper) announces() bool { return len(k.sinks) > 0 || k.command != "" }

// unneededSince returns since when the sinks' readers can do without a retiring
// token, or false while they cannot.
func (k *Keeper) unneededSince(rec *tokenRecord) (time.Time, bool) {
	switch {
	case !k.announces() || tokenless(k.source):
		return time.Time{}, true
	case k.dryRun:
		// An earlier real run may have given it to a reader that still has it.
		return time.Time{}, rec.fingerprint() != k.tokens.Announced
	}
	return k.sinkState.done, !k.sinkState.done.IsZero()
}

// announce puts the current token in the sinks, and then starts the command.
func (k *Keeper) announce(ctx context.Context) {
	state, current := &k.sinkState, k.tokens.Current
	if state.running != nil {
		select {
		case <-state.running.ended:
			k.commandEnded()
		default:
			return
		}
	}
	usable := current != nil && !current.Dead && !k.checks.denied
	if !usable || !k.announces() || k.dryRun {
		return
	}
	if !state.done.IsZero() {
		k.mendSinks(ctx, current.Token.Token)
		return
	}
	// The command would run twice in a row if the next token is about to come.
	nextIsComing := k.mints.call != nil && !k.mints.retry.HasFailed()
	if nextIsComing || k.sinkMayBeNewer() || !k.nextWake.Due(state.retry.At) {
		return
	}

	if sink, err := k.fillSinks(ctx, current.Token.Token); err != nil {
		k.sinkFailed(ctx, sink, fmt.Errorf("%w (the old token is kept until then)", err))
		return
	}
	k.problems.Clear(jobSink)
	if k.provisional {
		state.done = time.Now()
		return
	}
	if k.command == "" || k.tokens.Announced == current.fingerprint() {
		k.tokens.Announced, state.done = current.fingerprint(), time.Now()
		k.problems.Clear(jobCommand)
		return
	}
	state.running = k.startCommand(ctx, current.fingerprint())
}

// sinkMayBeNewer is for a Store that may be out of date, as after a full disk or from a backup.
// Its token may have been revoked since, while the one in a sink lives.
func (k *Keeper) sinkMayBeNewer() bool {
	if k.sinkState.obtained || !k.checks.wanted {
		return false
	}
	var known []secret.Token
	for _, rec := range k.tokens.all() {
		known = append(known, rec.Token.Token)
	}
	for _, sink := range k.sinks {
		if other, ok := sink.(comparableSink); ok && other.HoldsUnknown(known) {
			k.problems.Put(jobSink, problem.TokenSink, fmt.Sprintf("%s has a token that regkeep has no record of, and that may be newer than its own; "+
				"it stays there until Consul confirms regkeep's token, or there is a new one", sink.Name()))
			return true
		}
	}
	return false
}

func (k *Keeper) sinkFailed(ctx context.Context, sink Sink, err error) {
	pace := timing.LocalPace()
	if errors.Is(err, secret.ErrNoAnswer) {
		pace = timing.NoAgentPace()
	}
	k.sinkState.retry.Failed(pace)
	if ctx.Err() == nil {
		cause := problems.OneLine(k.tokens.Current.Token.Scrub(err.Error()))
		k.problems.Put(jobSink, problem.TokenSink, fmt.Sprintf("cannot write the token to %s: %s", sink.Name(), cause))
	}
}

// mendSinks answers CheckSinks. The command is not run again: the token is the one that it has
// announced, and a program that keeps deleting the sink must not cause a restart each time.
func (k *Keeper) mendSinks(ctx context.Context, token secret.Token) {
	if !k.sinksDoubted.Load() || !k.nextWake.Due(k.sinkState.retry.At) {
		return
	}
	k.sinksDoubted.Store(false)
	for _, sink := range k.sinks {
		if readable, ok := sink.(readableSink); !ok || readable.Holds(token) {
			continue
		}
		if err := put(ctx, sink, token); err != nil {
			k.sinksDoubted.Store(true)
			k.sinkFailed(ctx, sink, err)
			return
		}
		k.log.Warn("a sink had lost its token, and was written again", "sink", sink.Name())
	}
	k.sinkState.retry = timing.Retry{}
	k.problems.Clear(jobSink)
}

// fillSinks tries every sink, and returns the first failure.
func (k *Keeper) fillSinks(ctx context.Context, token secret.Token) (failed Sink, first error) {
	for _, sink := range k.sinks {
		if err := k.fillSink(ctx, sink, token); err != nil && first == nil {
			failed, first = sink, err
		}
	}
	return failed, first
}

func (k *Keeper) fillSink(ctx context.Context, sink Sink, token secret.Token) error {
	if readable, ok := sink.(readableSink); ok {
		if readable.Holds(token) {
			return nil
		}
		if k.tokens.Announced == token.Fingerprint() {
			// The sink was lost, so its reader may have started without the token.
			k.tokens.Announced = ""
			k.save()
		}
	}
	return put(ctx, sink, token)
}

func put(ctx context.Context, sink Sink, token secret.Token) error {
	ctx, cancel := context.WithTimeout(ctx, sinkTimeout)
	defer cancel()
	return sink.Put(ctx, token)
}

func (k *Keeper) startCommand(ctx context.Context, token secret.Fingerprint) *commandRun {
	secrets := k.store.Tokens()
	for _, i := range k.issuers {
		secrets = append(secrets, i.Status().Parent.Token)
	}
	run := &commandRun{token: token, ended: make(chan struct{})}
	go func() {
		run.err = runCommand(ctx, k.command, commandTimeout, secrets)
		close(run.ended)
		k.notify()
	}()
	return run
}

func (k *Keeper) commandEnded() {
	run := k.sinkState.running
	k.sinkState.running = nil
	if run.err != nil {
		k.sinkState.retry.Failed(timing.SlowPace())
		k.problems.Put(jobCommand, problem.OnRotate, fmt.Sprintf("the -on-rotate command failed: %v; fix it (it is retried, and the old token is kept until it succeeds)", run.err))
		return
	}
	k.tokens.Announced = run.token
	k.record("on-rotate", run.token, "the command succeeded")
}

// awaitCommand is for a shutdown, when the command has been told to stop. If
// it had succeeded by then, a restart must not run it again.
func (k *Keeper) awaitCommand() {
	if run := k.sinkState.running; run != nil {
		<-run.ended
		if run.err == nil {
			k.commandEnded()
		}
	}
}
