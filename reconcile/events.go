package reconcile

import (
	"context"
	"time"

	"regkeep/reconcile/internal/node"
)

// takeEvents turns what has happened since the last step into units to read or to
// plan, or into a full sync. An event only says what to read; no write is planned from it.
func (r *Reconciler) takeEvents(ctx context.Context) {
	r.takeFileEvents()
	r.takeCatalogNews()
	if r.observer.TakeNomadNews() {
		r.checkAllocations()
	}
	now := time.Now()
	if isDue(r.pace.nextPoll(r.synced.observed)) {
		r.pollHealth(ctx)
	}
	for _, unit := range append(r.units.readTimers.TakeDue(now), r.units.evidenceTimers.TakeDue(now)...) {
		r.pace.readSoon(unit)
	}
	r.units.replan(r.units.planTimers.TakeDue(now)...)
}

func (r *Reconciler) takeFileEvents() {
	if r.Mirror == nil {
		return
	}
	changed, other := r.Mirror.TakeChanged()
	if other {
		r.pace.syncSoon()
	}
	read := r.pace.readLater
	if len(r.input.replaced) > 0 { // the entry may be on a token that is about to be revoked
		read = r.pace.readSoon
	}
	for _, unit := range changed {
		read(unit)
	}
}

func (r *Reconciler) takeCatalogNews() {
	kinds, catalog := r.observer.CatalogNews()
	if len(kinds) == 0 {
		return
	}
	if catalog == nil || !r.synced.complete || node.MembershipIn(catalog) != r.units.cache.Membership() {
		r.pace.syncSoon()
		return
	}
	for _, kind := range kinds {
		for _, unit := range r.units.cache.CatalogChanges(catalog, kind) {
			r.pace.readLater(unit)
		}
	}
}

func (r *Reconciler) checkAllocations() {
	if r.synced.observed {
		r.reviewExtensions()
	}
	if r.cleaner.NomadMatters(r.units.cache.Allocations()) {
		r.pace.syncSoon()
	}
}

// pollHealth asks the agent for its failing checks. It has no blocking query for
// them, and polling costs the servers nothing.
func (r *Reconciler) pollHealth(ctx context.Context) {
	r.pace.lastPoll = time.Now()
	notPassing, err := r.Consul.NotPassing(ctx, r.observer.Token())
	if err != nil {
		r.pace.syncSoon()
		return
	}
	for _, unit := range r.units.cache.HealthChanges(notPassing) {
		r.pace.readHealth(unit)
	}
}
