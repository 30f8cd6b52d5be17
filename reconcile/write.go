package reconcile

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"regkeep/reconcile/internal/apply"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// A batch of writes to the agent is sized to end when the next thing is due, within
	// these bounds. So a large rotation keeps no frozen check and no orphan waiting.
	minBatchTime = 50 * time.Millisecond
	maxBatchTime = 500 * time.Millisecond
	minBatch     = 2
	maxBatch     = 256
	// firstWriteTime stands for the time of one write until that has been measured.
	firstWriteTime = 10 * time.Millisecond
)

// writeState is what paces the writes.
type writeState struct {
	each time.Duration // the recent time of one write to the agent
	// paused has the tokens that a write found dead, and until when none is sent under them.
	paused map[secret.Token]time.Time

	flushErr   error
	flushRetry time.Time
}

func (w *writeState) batchSize(until time.Time) int {
	return min(max(int(min(max(time.Until(until), minBatchTime), maxBatchTime)/w.each), minBatch), maxBatch)
}

func (w *writeState) measure(began time.Time, writes int) {
	if writes > 0 {
		w.each = max((w.each+time.Since(began)/time.Duration(writes))/2, time.Microsecond)
	}
}

func (r *Reconciler) applier() apply.Applier {
	r.latest.Store(new(r.facts))
	return apply.Applier{
		History: r.syncer.History, Consul: r.Consul, Mirror: r.Mirror, Watchdog: r.watchdog, Late: r.late, Notices: &r.notices,
		Cache: r.units.cache, Facts: &r.facts, Latest: &r.latest, Reader: r.observer.Token(),
	}
}

// write makes the catalog writes that seen justifies, while that reading is young, and
// then one batch of writes to the agent.
func (r *Reconciler) write(ctx context.Context, seen *node.Observation) {
	r.repair(ctx, seen)
	if r.synced.cleanup.Writes() {
		dead, next := r.cleaner.Apply(ctx, r.applier(), r.synced.cleanup, r.flush)
		r.out.Dead = append(r.out.Dead, dead...)
		r.pace.syncAt(next)
	}
	maps.DeleteFunc(r.writes.paused, func(_ secret.Token, until time.Time) bool { return !time.Now().Before(until) })
	r.moveBatch(ctx)
	r.nodeBatch(ctx)
}

// withoutPaused returns the steps that may be taken now, and when the others may.
func (w *writeState) withoutPaused(steps []plan.Step) (ready []plan.Step, until time.Time) {
	ready = slices.DeleteFunc(steps, func(s plan.Step) bool {
		until = wait.Earliest(until, w.paused[s.Token])
		return !w.paused[s.Token].IsZero()
	})
	return ready, until
}

func (r *Reconciler) repair(ctx context.Context, seen *node.Observation) {
	var steps []plan.Step
	for unit, repairs := range r.units.repairs {
		if len(steps) < maxBatch && justifies(seen, unit) {
			steps = append(steps, repairs...)
			delete(r.units.repairs, unit)
			r.pace.confirm(unit)
		}
	}
	if len(steps) > 0 {
		r.out.Repairs = r.note(r.announce(steps).Repair(ctx, seen, steps))
	}
}

func (r *Reconciler) moveBatch(ctx context.Context) {
	var steps []plan.Step
	for size := r.writes.batchSize(r.nextEvent()); len(steps) < size && r.units.moves.Len() > 0; {
		// A unit that is out of date is queued again by the plan that follows its reading.
		if unit := r.units.moves.Take(); !r.pace.outdated[unit] {
			decision := r.planUnit(ctx, unit)
			ready, until := r.writes.withoutPaused(decision.Moves)
			steps = append(steps, ready...)
			r.units.moves.Remove(unit)
			r.units.planTimers.Set(unit, wait.Earliest(decision.PlanAt, until))
		}
	}
	if len(steps) == 0 {
		return
	}
	applier, began := r.announce(steps), time.Now()
	outcomes := applier.Move(ctx, steps)
	r.writes.measure(began, len(outcomes))
	r.out.Moves = r.note(outcomes)
	r.followMoves(steps, outcomes)
	if slices.ContainsFunc(outcomes, func(o apply.Outcome) bool { return o.Raced }) {
		r.readUnits(ctx) // or this step would report an entry as it was before its owner's write
	}
	r.wakeWatchdog()
}

func (r *Reconciler) nodeBatch(ctx context.Context) {
	ready, until := r.writes.withoutPaused(r.synced.steps)
	r.synced.steps = ready
	r.pace.syncAt(until)
	if len(r.synced.steps) == 0 {
		return
	}
	size := min(r.writes.batchSize(r.nextEvent()), len(r.synced.steps))
	steps := r.synced.steps[:size]
	applier, began := r.announce(steps), time.Now()
	outcomes := applier.Node(ctx, steps)
	r.writes.measure(began, len(outcomes))
	r.note(outcomes)
	r.pace.leader |= wholeReading
	r.synced.steps = r.synced.steps[size:]
	if len(r.synced.steps) == 0 || len(outcomes) < size {
		r.synced.steps = nil
		r.pace.syncSoon()
	}
}

// announce records steps on disk. If that fails they are taken all the same, unlike deletes.
func (r *Reconciler) announce(steps []plan.Step) apply.Applier {
	applier := r.applier()
	applier.Announce(steps)
	_ = r.flush()
	return applier
}

// note remembers how steps went, and returns how many succeeded.
func (r *Reconciler) note(outcomes []apply.Outcome) (succeeded int) {
	for _, o := range outcomes {
		r.facts.Writes.Note(o.At, o.Written...)
		if o.Err == nil {
			succeeded++
		}
		if o.Err == nil && o.Fought {
			r.fights.Note(o.Task, o.At)
		}
		if errors.Is(o.Err, secret.ErrDead) {
			r.out.Dead, r.writes.paused[o.Token] = append(r.out.Dead, o.Token), o.At.Add(retryEvery)
		}
		// A repair or a registration that was accepted may be needed again at once.
		if o.Err == nil && o.Action != task.Repair && o.Action != task.Register {
			r.facts.Retries.Forget(o.Task)
		} else if r.facts.Retries.Note(o.Task, o.Token, o.Err) {
			r.syncer.Failed(o.Task, o.Role, o.Err)
		}
	}
	return succeeded
}

// followMoves brings the cache up to date after a batch. A plain move off one of our
// tokens needs only its files, since the full sync before the revocation confirms it.
func (r *Reconciler) followMoves(steps []plan.Step, outcomes []apply.Outcome) {
	r.takeFileEvents()
	doubtful := map[registry.Key]int{}
	for _, s := range steps {
		doubtful[s.Unit]++
	}
	foreign := func(e *registry.Entry) bool { return !r.facts.Policy.Holds(e.Token.Fingerprint()) }
	for _, o := range outcomes {
		if o.Err == nil && !o.Raced && !slices.ContainsFunc(o.Put.Entries(), foreign) {
			doubtful[o.Unit]--
		}
	}
	var plain []registry.Key
	for unit, count := range doubtful {
		if count == 0 {
			plain = append(plain, unit)
		} else {
			r.pace.confirm(unit)
		}
	}
	contents, err := r.Mirror.ReadSome(datadir.Selection{Units: plain})
	files := map[registry.Key][]*registry.Entry{}
	for _, e := range contents.Entries {
		files[node.UnitOfFile(e)] = append(files[node.UnitOfFile(e)], e)
	}
	for _, unit := range plain {
		if err != nil || !r.units.cache.FollowMove(unit, files[unit]) {
			r.pace.confirm(unit)
			continue
		}
		r.syncer.Moved(files[unit])
		delete(r.pace.outdated, unit)
		r.units.replan(unit)
	}
}

// flush writes the log. The report has the error that it returns.
func (r *Reconciler) flush() error {
	r.writes.flushErr, r.writes.flushRetry = r.Log.Flush(), time.Time{}
	for _, note := range r.Log.Notes() {
		r.Logger.Warn("state was set aside", "detail", note)
	}
	if r.writes.flushErr != nil {
		r.writes.flushRetry = time.Now().Add(2 * retryEvery)
	}
	return r.writes.flushErr
}
