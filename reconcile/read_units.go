package reconcile

import (
	"context"
	"slices"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
)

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
	if whole || lostFile || r.cleaner.Outdated(r.synced.cleanup) {
		r.pace.syncSoon()
	} else if len(seen.Allocations()) > 0 {
		r.checkAllocations()
	}
	return seen
}
