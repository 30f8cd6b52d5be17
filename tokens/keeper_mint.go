package tokens

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
)

// overdueAfter is when a mint without an answer is reported.
const overdueAfter = 10 * time.Second

// Vault gives up on Consul after 90 s by default. A mint that fails after lostAfter has probably
// ended in that way, and Consul may make its token all the same. That is reported for lostShownFor.
const (
	lostAfter    = time.Minute
	lostShownFor = time.Hour
)

// startMint asks the source for a token in a goroutine of its own, so that a slow answer
// delays nothing else. followMint takes the answer.
func (k *Keeper) startMint(ctx context.Context, reason string) {
	current := k.tokens.Current
	rescue := current != nil && current.gone(time.Now()) && !k.mints.refused
	call := k.Store.beginMint(k.Role(), reason, k.notify)
	k.mints.call, k.mints.ownCall, k.mints.overdue = call, true, false
	source, pace := k.Source, k.mints.shared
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
	if k.nextWake.Reached(k.mints.lost.Add(lostShownFor)) {
		k.problems.Clear(jobLostMint)
	}
	call := k.mints.call
	if call == nil {
		return
	}
	switch progress := call.follow(k.notify); {
	case progress.rec != nil:
		k.takeMinted(progress.rec)
	case progress.err != nil && k.mints.ownCall && ctx.Err() == nil:
		k.mintFailed(call, progress.err)
	case progress.err != nil: // an earlier keeper's settings may have been the cause
	case progress.overdue:
		k.reportOverdue()
		return
	default:
		return
	}
	k.mints.call = nil
	k.Store.endMint(k.Role())
}

func (k *Keeper) takeMinted(rec *tokenRecord) {
	k.mints.retry, k.mints.last, k.mints.refused = timing.Retry{}, time.Now(), false
	k.problems.Clear(jobMint)
	reason := rec.Reason
	if rec.Source != k.Source.name() || k.tokens.Pending != nil {
		k.queueRevoke(rec, "the source changed before it was used")
	} else {
		k.setPending(rec)
	}
	k.save()
	k.record("mint", rec.fingerprint(), reason)
}

func (k *Keeper) mintFailed(call *mintCall, err error) {
	outage, ok := errors.AsType[lease.OutageError](err)
	k.mints.refused = !ok || outage.Outage() == 0
	k.mints.retry.FailedWith(err, k.mints.pace)
	k.problems.Put(jobMint, k.Source.issuer().Status().ProblemCode, err.Error())
	if time.Since(call.began) > lostAfter {
		k.reportLost(call)
	}
	switch {
	case errors.Is(err, lease.ErrBusy): // callers of Rotate wait for the retry
	case slices.ContainsFunc(k.waiting, func(r *rotation) bool { return r.asked.After(call.began) }):
		k.mints.retry = timing.Retry{} // the cause may have ended before the caller came
	default:
		k.answer(false, err)
	}
}

func (k *Keeper) reportLost(call *mintCall) {
	k.mints.lost = time.Now()
	message := fmt.Sprintf("a request for a token from %s at %s failed after %s, and Consul may make that token all the same, "+
		"with no lease to end it; when Consul answers again, look in consul acl token list for a token of that role "+
		"and about that time which regkeep status -all does not show on any node, and delete it",
		k.Source.name(), call.began.UTC().Format(time.RFC3339), time.Since(call.began).Round(time.Second))
	k.problems.Put(jobLostMint, problem.MintLost, message)
}

func (k *Keeper) reportOverdue() {
	from := k.Source.issuer()
	if from == nil || k.mints.overdue {
		return
	}
	k.mints.overdue = true
	k.mints.retry.Failed(k.mints.pace) // so that nobody waits for this token
	k.problems.Put(jobMint, from.Status().ProblemCode, fmt.Sprintf(
		"the request for a token from %s has had no answer for over %s, and is still waited for; "+
			"check that Consul has a leader that answers, and see the log of %s",
		k.Source.name(), overdueAfter, from.Status().Name))
}
