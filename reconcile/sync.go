package reconcile

import (
	"context"
	"slices"
	"time"

	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/problem"
)

// syncState is what the last full sync found.
type syncState struct {
	observed, complete bool
	lastComplete       time.Time // when it began
	lastRequest        uint64
	reloadSince        time.Time // zero unless a reload has left entries unlisted
	err                error
	problems           []problem.Problem // of the reading
	overflows          int

	node    plan.NodeDecision
	steps   []plan.Step // those of node that are still to be taken
	cleanup orphan.Plan
}

// fullSync reads the whole node, and plans what belongs to no single unit. It returns
// nil if the agent could not be read.
func (r *Reconciler) fullSync(ctx context.Context) *node.Observation {
	began := time.Now()
	r.takeFileEvents() // this reading covers them
	result := r.observer.Whole(ctx, r.input.readers, r.pace.leader != 0 || len(r.awaitSync) > 0)
	r.refuse(result.Dead)
	seen := result.Seen
	r.synced.problems, r.synced.err, r.units.rightsErr = result.Problems, result.Err, nil
	if seen != nil {
		if err := r.Log.Bind(r.observer.Self().Owner()); err != nil {
			seen, r.synced.problems = nil, append(r.synced.problems, report.AgentDown(err))
		}
	}
	r.synced.observed, r.synced.complete = seen != nil, seen != nil && seen.Catalog != nil
	r.pace.didSync(seen.FromLeader())
	r.pace.syncAt(result.Retry)
	if r.synced.complete {
		r.synced.lastComplete, r.synced.lastRequest = began, r.input.SyncRequest
	} else {
		clear(r.fights) // an outage explains the repairs that follow it
	}
	if seen == nil {
		if r.watchdog != nil && problem.ConsulAgent.In(result.Problems) {
			r.watchdog.AgentDown()
		}
		if result.AgentStopped {
			r.syncer.AgentStopped()
		}
		r.forgetNode()
		return nil
	}

	r.facts.Self, r.facts.Policy.Held = r.observer.Self(), intentlog.SyncTokens(r.Log, r.input.held)
	r.facts.Policy.Configured = r.input.configuredRole(r.facts.Self)
	r.facts.Policy.Evictions = intentlog.Evictions(r.Log, seen)
	r.facts.Writes.Expire(seen.Now)
	r.fights.Expire(seen.Now)
	r.noteOverflow()
	r.followReload(seen)
	lost := r.syncer.Whole(seen, r.facts.Policy.Held)
	r.pace.syncAt(r.syncer.NextLook(seen))
	r.units.replan(r.units.cache.Update(seen)...)
	r.reviewExtensions()
	r.forgetUntied()
	r.forgetOwnersRights()
	for unit := range r.facts.Retries {
		r.units.replan(unit) // forgets the retries of a unit that is gone
	}
	r.facts.Trouble = r.units.cache.Membership().Trouble(r.facts.Self.NodeID)
	r.pace.rows, r.pace.wholeOnly = r.units.cache.Rows(), !r.synced.complete || len(lost) > 0
	r.planNode(ctx, seen, lost)
	r.synced.cleanup = r.cleaner.Whole(ctx, seen, r.syncer.Departures(seen))
	r.units.readForEvidence(r.synced.cleanup.ReadAgain)
	r.pace.syncAt(r.synced.cleanup.Next)
	r.wakeWatchdog()
	return seen
}

// followReload reads again, after ever longer gaps, until the agent lists what it has
// files for. The end of a reload causes no event.
func (r *Reconciler) followReload(seen *node.Observation) {
	const firstGap = 200 * time.Millisecond
	if seen.Local.Reloading {
		r.synced.reloadSince = seen.Now
	}
	if r.synced.reloadSince.IsZero() {
		return
	}
	for key := range seen.Local.Files {
		if !seen.Local.Agent.Has(key) {
			r.pace.syncAt(seen.Now.Add(max(firstGap, seen.Now.Sub(r.synced.reloadSince))))
			return
		}
	}
	r.synced.reloadSince = time.Time{}
}

// forgetUntied drops the record of each sidecar that is gone, or that its owner has changed.
func (r *Reconciler) forgetUntied() {
	for key, record := range r.Log.Untied.All() {
		if !plan.IsUntied(record, r.units.cache.File(key)) {
			r.Log.Untied.Delete(key)
		}
	}
}

func (r *Reconciler) noteOverflow() {
	if r.Mirror != nil && r.Mirror.Overflows() != r.synced.overflows {
		r.synced.overflows = r.Mirror.Overflows()
		r.notices.Add(problem.New(problem.Race, "the kernel dropped file events, so a move may have run unguarded; raise fs.inotify.max_queued_events"))
	}
}

func (r *Reconciler) planNode(ctx context.Context, seen *node.Observation, lost registry.Set) {
	in := plan.NodeInput{Seen: seen, Directories: r.input.directories, Applied: r.Log.Declared.All(), Lost: lost, Last: r.synced.node}
	r.askRights(ctx, in.Needs(&r.facts))
	decision := plan.Node(seen.Now, &r.facts, in)
	r.synced.steps, decision.Steps = decision.Steps, nil
	r.synced.node, r.facts.Declared, r.facts.Policy.Declared = decision, decision.Declared, decision.Declared.Managed
	r.account(registry.Key{}, decision.Summary, decision.Needed)
	r.pace.syncAt(decision.PlanAt)
	for _, unit := range decision.GivenUp {
		r.applier().GiveUp(unit)
	}
}

// forgetNode is called when the agent cannot be read. Nothing that was known of it
// may be reported or acted on, and every grace starts again.
func (r *Reconciler) forgetNode() {
	r.units = newUnits()
	r.awaitSyncOfReplaced() // entries may leave them unseen
	r.synced.node, r.synced.steps, r.synced.cleanup = r.synced.node.Interrupted(), nil, orphan.Plan{}
	r.syncer.Interrupt()
	r.cleaner.Interrupt()
	r.entries.Clear()
	r.pace.wholeOnly = true
	r.pace.syncAt(time.Now().Add(retryEvery))
	if len(r.input.readers.List()) == 0 && r.observer.Files() != nil {
		r.listFromFiles()
	}
}

// listFromFiles reports the entries while no token can read the agent.
func (r *Reconciler) listFromFiles() {
	contents, err := r.observer.Files().Read()
	if err != nil {
		r.synced.problems = append(r.synced.problems, problem.New(problem.DataDir, "%v", err))
		return
	}
	facts := r.facts
	facts.Policy.Held = r.Log.Holders()
	for token, role := range r.input.held {
		facts.Policy.Held[token.Fingerprint()] = intent.Holder{Role: role}
	}
	r.entries.Set(registry.Key{}, plan.WithoutToken(&facts, contents.Entries, r.Log.Declared.All()))
}

// readUnits reads the outdated units. It returns nil, and asks for a full sync, if that
// fails or shows something that only a full sync can explain.
func (r *Reconciler) readUnits(ctx context.Context) *node.Observation {
	if r.pace.wholeOnly {
		return nil
	}
	r.takeFileEvents() // this reading covers them
	seen, err := r.observer.Some(ctx, r.units.cache, r.pace.outdated, r.pace.leader&anyReading != 0)
	if err != nil || !r.units.cache.Accepts(seen) || !r.syncer.SameDirectory() {
		r.pace.wholeOnly = true
		r.pace.syncSoon()
		return nil
	}
	r.pace.didRead(seen.FromLeader())

	var before []*registry.Entry
	for unit := range seen.Only {
		before = append(before, r.units.cache.Unit(unit).Files...)
	}
	r.syncer.Some(seen, before)
	r.pace.syncAt(r.syncer.NextLook(seen))
	r.units.replan(r.units.cache.Update(seen)...)
	r.pace.rows = r.units.cache.Rows()

	readAgain, whole := r.cleaner.Some(seen, r.syncer.Departures(seen))
	r.units.readForEvidence(readAgain)
	if whole {
		r.pace.leader |= wholeReading
	}
	// A declared entry must come back. One that is still listed may be half deregistered.
	lostFile := slices.ContainsFunc(before, func(e *registry.Entry) bool {
		return seen.Local.Files[e.Key] == nil && (r.facts.Declared.Wanted[e.Key] || seen.Local.Agent.Has(e.Key))
	})
	if whole || lostFile || r.syncer.HasMismatch() || r.cleaner.Outdated(r.synced.cleanup) {
		r.pace.syncSoon()
	} else if len(seen.Allocations()) > 0 {
		r.checkAllocations()
	}
	return seen
}
