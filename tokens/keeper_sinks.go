package tokens

import (
	"context"
	"errors"
	"fmt"
	"time"

	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// sinkTimeout bounds how long one sink can delay the keeper's other work.
const sinkTimeout = 10 * time.Second

// sinkState is the progress of telling others about the current token: first
// the sinks, then the command.
type sinkState struct {
	retry, reruns timing.Retry // of the sinks, and of the command
	filled        bool
	done          time.Time // zero until all have succeeded
	running       *commandRun
	// overdue says that the readers were last told of a token that has died or ended.
	overdue bool
	// obtained is set once this Keeper has made a token current. Until then it has the Store's.
	obtained bool
}

type commandRun struct {
	token secret.Fingerprint
	ended chan struct{}
	err   error
}

// restart is for a new token, which replaces old. A command that is running is left to finish:
// cutting a restart of Nomad short would be worse than waiting for it.
func (s *sinkState) restart(old *tokenRecord) {
	*s = sinkState{running: s.running, obtained: true, overdue: s.overdue || old != nil && old.gone(time.Now())}
}

// firstRun reports whether the command is running and has not failed for this token.
func (s *sinkState) firstRun() bool { return s.running != nil && !s.reruns.HasFailed() }

// announces reports whether there is anyone to tell about a new token.
func (k *Keeper) announces() bool { return len(k.Sinks) > 0 || k.OnRotate != "" }

// unneededSince returns since when the sinks' readers can do without a retiring
// token, or false while they cannot.
func (k *Keeper) unneededSince(rec *tokenRecord) (time.Time, bool) {
	switch {
	case !k.announces() || tokenless(k.Source):
		return time.Time{}, true
	case k.DryRun:
		// An earlier real run may have given it to a reader that still has it.
		return time.Time{}, rec.fingerprint() != k.tokens.Announced
	}
	return k.sinkState.done, !k.sinkState.done.IsZero()
}

// announce puts the current token in the sinks, and then starts the command. The sinks do not wait for
// an earlier run, since the token that they have may be dead.
func (k *Keeper) announce(ctx context.Context) {
	state, current := &k.sinkState, k.tokens.Current
	if state.running != nil {
		select {
		case <-state.running.ended:
			k.commandEnded()
		default:
		}
	}
	usable := current != nil && !current.Dead && !k.checks.denied
	if !usable || !k.announces() || k.DryRun {
		return
	}
	// The command would run twice in a row if the next token is about to come.
	nextIsComing := k.mints.call != nil && !k.mints.retry.HasFailed()
	if state.filled {
		k.mendSinks(ctx, current.Token.Token)
	} else if !nextIsComing && !k.sinkMayBeNewer() && k.nextWake.Due(state.retry.At) {
		k.fillSinks(ctx, current.Token.Token)
	}
	ready := state.filled && !state.retry.HasFailed() && state.running == nil && !nextIsComing
	if ready && state.done.IsZero() && k.nextWake.Due(state.reruns.At) {
		k.tellReaders(ctx, current.fingerprint())
	}
	if state.overdue && state.firstRun() {
		k.problems.Put(jobCommand, problem.OnRotate, "the last token has died, and the -on-rotate command has yet to "+
			"finish for the new one, so its readers may have none that works; wait, or make the command faster")
	}
}

// tellReaders starts the command, unless there is no need to.
func (k *Keeper) tellReaders(ctx context.Context, token secret.Fingerprint) {
	switch state := &k.sinkState; {
	case k.Provisional:
		state.done = time.Now()
	case k.OnRotate == "" || k.tokens.Announced == token:
		k.tokens.Announced, state.done, state.overdue = token, time.Now(), false
		k.problems.Clear(jobCommand)
	default:
		state.running = k.startCommand(ctx, token)
	}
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
	for _, sink := range k.Sinks {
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
		cause := problem.Excerpt(k.tokens.Current.Token.Scrub(err.Error()))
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
	for _, sink := range k.Sinks {
		if readable, ok := sink.(readableSink); !ok || readable.Holds(token) {
			continue
		}
		if err := put(ctx, sink, token); err != nil {
			k.sinksDoubted.Store(true)
			k.sinkFailed(ctx, sink, err)
			return
		}
		k.Log.Warn("a sink had lost its token, and was written again", "sink", sink.Name())
	}
	k.sinkState.retry = timing.Retry{}
	k.problems.Clear(jobSink)
}

// fillSinks tries every sink, and reports the first failure.
func (k *Keeper) fillSinks(ctx context.Context, token secret.Token) {
	k.sinkState.filled = true
	for _, sink := range k.Sinks {
		if err := k.fillSink(ctx, sink, token); err != nil && k.sinkState.filled {
			k.sinkState.filled = false
			k.sinkFailed(ctx, sink, fmt.Errorf("%w (the old token is kept until then)", err))
		}
	}
	if k.sinkState.filled {
		k.sinkState.retry = timing.Retry{}
		k.problems.Clear(jobSink)
	}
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
	secrets := k.Store.Tokens()
	for _, i := range k.issuers {
		secrets = append(secrets, i.Status().Parent.Token)
	}
	run := &commandRun{token: token, ended: make(chan struct{})}
	go func() {
		run.err = k.runCommand(ctx, k.OnRotate, commandTimeout, secrets)
		close(run.ended)
		k.notify()
	}()
	return run
}

func (k *Keeper) commandEnded() {
	run := k.sinkState.running
	k.sinkState.running = nil
	if run.err != nil {
		k.sinkState.reruns.Failed(timing.SlowPace())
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
