package tokens

import (
	"context"
	"errors"
	"fmt"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/timing"
)

// overdueAfter is when a mint without an answer is reported.
const overdueAfter = 10 * time.Second

// startMint asks the source for a token in a goroutine of its own, so that a slow answer
// delays nothing else. followMint takes the answer.
func (k *Keeper) startMint(ctx context.Context, reason string) {
	current := k.tokens.Current
	rescue := current != nil && current.gone(time.Now()) && !k.mints.refused
	call := k.store.beginMint(k.role, reason, k.notify)
	k.mints.call, k.mints.ownCall, k.mints.overdue = call, true, false
	source, pace := k.source, k.mints.shared
	go func() {
		leave, err := pace.enter(ctx, rescue)
		if err != nil {
			call.end(nil, err)
			return
		}
		defer leave()
		defer time.AfterFunc(overdueAfter, call.markOverdue).Stop()
		call.end(obtainRecord(ctx, source))
	}()
}

// followMint makes the answer to a mint the pending token.
func (k *Keeper) followMint(ctx context.Context) {
	call := k.mints.call
	if call == nil {
		return
	}
	switch progress := call.follow(k.notify); {
	case progress.rec != nil:
		k.takeMinted(progress.rec)
	case progress.err != nil && k.mints.ownCall && ctx.Err() == nil:
		k.mintFailed(progress.err)
	case progress.err != nil: // an earlier keeper's settings may have been the cause
	case progress.overdue:
		k.reportOverdue()
		return
	default:
		return
	}
	k.mints.call = nil
	k.store.endMint(k.role)
}

func (k *Keeper) takeMinted(rec *tokenRecord) {
	k.mints.retry, k.mints.last, k.mints.refused = timing.Retry{}, time.Now(), false
	k.problems.Clear(jobMint)
	reason := rec.Reason
	if rec.Source != k.source.name() || k.tokens.Pending != nil {
		k.queueRevoke(rec, "the source changed before it was used")
	} else {
		k.tokens.Pending, k.checks.pending, k.checks.unasked = rec, timing.Retry{}, nil
	}
	k.save()
	k.record("mint", rec.fingerprint(), reason)
}

func (k *Keeper) mintFailed(err error) {
	outage, ok := errors.AsType[lease.OutageError](err)
	k.mints.refused = !ok || outage.Outage() == 0
	k.mints.retry.FailedWith(err, k.mintPace)
	k.problems.Put(jobMint, k.source.issuer().Status().ProblemCode, err.Error())
	if !errors.Is(err, lease.ErrBusy) { // else callers of Rotate wait for the retry
		k.answer(false, err)
	}
}

func (k *Keeper) reportOverdue() {
	from := k.source.issuer()
	if from == nil || k.mints.overdue {
		return
	}
	k.mints.overdue = true
	k.mints.retry.Failed(k.mintPace) // so that nobody waits for this token
	k.problems.Put(jobMint, from.Status().ProblemCode, fmt.Sprintf(
		"the request for a token from %s has had no answer for over %s, and is still waited for; "+
			"check that Consul has a leader that answers, and see the log of %s",
		k.source.name(), overdueAfter, from.Status().Name))
}
