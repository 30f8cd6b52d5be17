// Package reconcile keeps the catalog true for the local node.
//
// The Reconciler works on units: a service with its checks and its sidecar, or one
// node-level check. An event names units. They are read into a cache and planned, and
// those that need a move wait in a queue. Behind that, a full sync reads the whole
// node: now and then as an audit, and before every delete and every revocation.
//
// A stale catalog may prompt a write but never justifies one: the step reads again,
// consistently, and plans anew. Every step is safe to repeat.
//
// Sweep is the one-shot cleanup. See docs/architecture.md for the inner packages.
package reconcile

import (
	"context"
	"sync/atomic"
	"time"

	"regkeep/reconcile/guard"
	"regkeep/reconcile/internal/extension"
	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/reconcile/internal/ttl"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// Reconciler is the controller of the local node. One goroutine calls Step or Pass, and
// owns all of its state. Only Entries may be called from others. The zero value needs Configure.
type Reconciler struct {
	Options
	observer   *observe.Observer
	syncer     *intentlog.Syncer
	prober     *tokenhealth.Prober
	witness    *tokenhealth.Witness
	cleaner    *orphan.Cleaner
	extensions *extension.Tracker
	watchdog   *ttl.Watchdog // nil if nothing is moved
	late       *guard.Late

	input  inputState
	pace   pace
	facts  plan.Facts
	units  *units
	synced syncState
	writes writeState
	// latest is a copy of facts for other goroutines, as of the last write or the end of the last step.
	latest atomic.Pointer[plan.Facts]

	fights  task.Fights
	notices problem.Notices
	entries report.Table
	// awaitSync has the tokens that no consistent full sync has been seen to do without, since they
	// were replaced or since an entry left them.
	awaitSync map[secret.Fingerprint]bool
	// out is the report of the step under way.
	out Report
}

// Step does what is due, and takes about half a second at most for moves. Call it again
// after Wake, after a change of the Input, and at the Report's Next. Queries that it
// starts run until ctx ends or the Reconciler is closed.
func (r *Reconciler) Step(ctx context.Context, in Input) Report {
	r.out = Report{uses: uses{left: map[secret.Fingerprint]bool{}}}
	r.takeInput(in)
	r.decideExtensions(ctx)
	r.takeEvents(ctx)

	seen := r.readWhatIsDue(ctx)
	r.planUnits(ctx, seen)
	if r.needsConsistentReading(seen) {
		seen = r.readConsistently(ctx)
		r.planUnits(ctx, seen)
	}
	if !r.DryRun {
		r.write(ctx, seen)
		r.planUnits(ctx, nil)
	}
	return r.finish()
}

// Pass is a Step that begins with a full sync, and whose Report has the Entries.
func (r *Reconciler) Pass(ctx context.Context, in Input) Report {
	r.pace.syncAtOnce()
	r.pace.polling = false // a full sync reads the health of every check
	out := r.Step(ctx, in)
	r.pace.polling = true
	out.Entries = r.Entries()
	return out
}

// Entries lists the services and node-level checks as of the last step, in key order.
func (r *Reconciler) Entries() []report.EntryStatus { return r.entries.List() }

// readWhatIsDue returns nil if nothing was read.
func (r *Reconciler) readWhatIsDue(ctx context.Context) *node.Observation {
	if !r.pace.syncDue(time.Now()) && isDue(r.pace.nextRead()) {
		if seen := r.readUnits(ctx); seen != nil {
			return seen
		}
	}
	if r.pace.syncDue(time.Now()) {
		return r.fullSync(ctx)
	}
	return nil
}

// needsConsistentReading reports whether a catalog write is planned that the reading does not justify.
func (r *Reconciler) needsConsistentReading(seen *node.Observation) bool {
	if r.DryRun {
		return false
	}
	for unit := range r.units.repairs {
		if !justifies(seen, unit) {
			return true
		}
	}
	return r.synced.cleanup.Writes() && !seen.FromLeader()
}

func justifies(seen *node.Observation, unit registry.Key) bool {
	return seen.FromLeader() && seen.Covers(unit)
}

// readConsistently reads what the planned writes concern from the leader.
func (r *Reconciler) readConsistently(ctx context.Context) *node.Observation {
	r.pace.leader |= anyReading
	if !r.synced.cleanup.Writes() {
		for unit := range r.units.repairs {
			r.pace.readSoon(unit)
		}
		if seen := r.readUnits(ctx); seen != nil {
			return seen
		}
	}
	return r.fullSync(ctx)
}

// Scope returns what the last step decided scope from. It must not be called during a step.
func (r *Reconciler) Scope() scope.Policy { return r.facts.Policy }
