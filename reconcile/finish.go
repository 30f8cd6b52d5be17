package reconcile

import (
	"maps"
	"slices"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// finish ends a step: it writes the log, and makes the report.
func (r *Reconciler) finish() Report {
	// The next batch of moves writes the log in any case, and comes at once.
	batchFollows := r.out.Moves > 0 && r.units.moves.Len() > 0
	if !batchFollows && !time.Now().Before(r.writes.flushRetry) {
		_ = r.flush()
	}
	r.entries.Commit()
	r.latest.Store(new(r.facts))
	r.syncBeforeRevocation()

	out, totals := r.out, r.units.totals
	out.Self, out.Reader, out.Err = r.observer.Self(), r.observer.Token(), r.synced.err
	out.Observed, out.Complete, out.Synced = r.synced.observed, r.synced.complete, r.synced.lastComplete
	out.SyncRequest = r.synced.lastRequest
	out.Orphans, out.Problems, out.Examples = r.synced.cleanup.Orphans, r.problems(), totals.Examples()
	out.Unchecked = r.synced.cleanup.Unchecked
	out.uses.users, out.uses.waiting = totals.Uses()
	for _, token := range r.input.UsedElsewhere {
		out.uses.users[token]++
	}
	out.uses.unsynced = maps.Clone(r.awaitSync)
	out.Busy, out.Wanted = totals.Busy(), totals.Wanted()
	out.Unconfirmed = !r.DryRun && (r.pace.leader != 0 || len(r.awaitSync) > 0)

	r.synced.cleanup = r.synced.cleanup.Remaining()
	r.pace.unwell = len(out.Problems)+len(r.synced.cleanup.Orphans) > 0 || !totals.Well()
	out.Next = r.nextStep()
	return out
}

// syncBeforeRevocation asks for a full sync once the moves off a token have ended.
func (r *Reconciler) syncBeforeRevocation() {
	if !r.synced.complete || len(r.awaitSync) == 0 {
		return
	}
	unneeded := func(token secret.Fingerprint) bool { return r.awaitSync[token] && !r.units.totals.Needed(token) }
	if r.units.moves.Len()+len(r.synced.steps) == 0 || slices.ContainsFunc(r.input.replaced, unneeded) {
		onlyServices := true
		for token := range r.awaitSync {
			onlyServices = onlyServices && rolename.IsOfService(r.facts.Policy.Held[token].Role)
		}
		r.syncAfterChange(onlyServices)
	}
}

func (r *Reconciler) problems() []problem.Problem {
	problems := slices.Concat(r.synced.problems, r.synced.node.Problems, r.units.totals.Problems(), r.fights.Problems(time.Now()), r.synced.cleanup.Problems)
	if err := r.units.rightsErr; err != nil {
		problems = append(problems, problem.New(problem.Permission, "%v; no proxy or gateway moves until the agent answers", err))
	}
	if r.synced.observed {
		problems = append(problems, r.cleaner.Problems()...)
	}
	if err := r.writes.flushErr; err != nil {
		problems = append(problems, problem.New(problem.State, "%v; moves go on, deletes wait until the state directory can be written", err))
	}
	return slices.Concat(problems, r.syncer.Problems(), r.notices.List())
}

// nextEvent is when something other than a write is due.
func (r *Reconciler) nextEvent() time.Time {
	next := wait.Earliest(r.pace.nextSync(), r.pace.nextRead(), r.pace.nextPoll(r.synced.observed), r.writes.flushRetry,
		r.units.planTimers.Next(), r.units.readTimers.Next(), r.units.evidenceTimers.Next(), r.units.nextProbe, r.extensions.Next())
	for _, until := range r.input.refused {
		next = wait.Earliest(next, until)
	}
	return next
}

func (r *Reconciler) nextStep() time.Time {
	if !r.DryRun && len(r.units.repairs)+r.units.moves.Len()+len(r.synced.steps) > 0 {
		return time.Now()
	}
	return r.nextEvent()
}
