package reconcile

import (
	"context"
	"maps"
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/queue"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
)

// units is what is known of each unit, and what each waits for.
type units struct {
	cache  *node.Cache
	totals *plan.Totals

	unplanned map[registry.Key]bool
	moves     queue.Work
	repairs   map[registry.Key][]plan.Step
	// A unit is planned again, or read again, at the time that its plan gave.
	planTimers, readTimers queue.Timers
	// evidenceTimers has the next reading of each unit that the log saw being deregistered.
	evidenceTimers queue.Timers

	// heartbeats has those that each unit's last plan was given.
	heartbeats map[registry.Key]map[registry.Key]datedHeartbeat

	nextProbe time.Time
	rightsErr error
}

func newUnits() *units {
	return &units{
		cache: node.NewCache(), totals: plan.NewTotals(), unplanned: map[registry.Key]bool{},
		repairs: map[registry.Key][]plan.Step{}, heartbeats: map[registry.Key]map[registry.Key]datedHeartbeat{},
	}
}

func (u *units) replan(keys ...registry.Key) {
	for _, key := range keys {
		if key != (registry.Key{}) {
			u.unplanned[key] = true
		}
	}
}

func (u *units) replanAll() {
	for unit := range u.cache.Units() {
		u.replan(unit.Key)
	}
}

// replanUnsettled is for a change of tokens. It leaves out each unit that agrees with the catalog, and
// whose entries are all on tokens that were current before the change and still are. So a rotation
// of one name costs nothing for the services of the others.
func (u *units) replanUnsettled(stayed map[secret.Token]bool, policy scope.Policy) {
	unsettled := func(e *registry.Entry) bool { return !stayed[e.Token] || policy.Evicted(e) }
	for unit := range u.cache.Units() {
		if len(unit.Files) == 0 || len(unit.Differences) > 0 || slices.ContainsFunc(unit.Files, unsettled) {
			u.replan(unit.Key)
		}
	}
}

// replanOn is for the units that have an entry on one of the tokens.
func (u *units) replanOn(tokens map[secret.Token]bool) {
	if len(tokens) == 0 {
		return
	}
	for unit := range u.cache.Units() {
		if slices.ContainsFunc(unit.Files, func(e *registry.Entry) bool { return tokens[e.Token] }) {
			u.replan(unit.Key)
		}
	}
}

func (u *units) readForEvidence(at map[registry.Key]time.Time) {
	for unit, due := range at {
		u.evidenceTimers.Set(unit, due)
	}
}

// planUnits asks what the plans may turn on, and plans the units that need it. seen is
// the reading that has just been taken, if any.
func (r *Reconciler) planUnits(ctx context.Context, seen *node.Observation) {
	if !r.synced.observed {
		return
	}
	if seen != nil || isDue(r.units.nextProbe) {
		r.probe(ctx)
	}
	needs := plan.Needs{}
	for unit := range r.units.unplanned {
		needs.AddEntries(&r.facts, r.units.cache.Unit(unit).Files)
	}
	r.askRights(ctx, needs)
	r.askOwnersRights(ctx)
	// In key order, so that units of one priority move in that order.
	for _, unit := range slices.SortedFunc(maps.Keys(r.units.unplanned), registry.Key.Compare) {
		r.planUnit(ctx, unit)
	}
	r.units.unplanned = map[registry.Key]bool{}
	if seen.FromLeader() && seen.Only == nil && !r.hasUntriedRepair() {
		clear(r.awaitSync)
	}
}

func (r *Reconciler) hasUntriedRepair() bool {
	for _, steps := range r.units.repairs {
		if slices.ContainsFunc(steps, func(s plan.Step) bool { return r.facts.Retries.Of(s.Task).Attempts == 0 }) {
			return true
		}
	}
	return false
}

// planUnit plans one unit from the cache, and puts it in the queues that the plan calls for.
func (r *Reconciler) planUnit(ctx context.Context, key registry.Key) plan.Decision {
	unit := r.units.cache.Unit(key)
	r.findWriters(ctx, unit)
	decision := plan.Unit(time.Now(), &r.facts, unit, r.readHeartbeats(unit))
	for _, token := range decision.AskAgent {
		r.prober.AskAgent(ctx, token)
	}
	r.account(key, decision.Summary, decision.Needed)
	r.units.planTimers.Set(key, decision.PlanAt)
	r.units.readTimers.Set(key, decision.ReadAt)
	if r.DryRun {
		return decision
	}
	r.followWorkloads(decision.Workloads)
	delete(r.units.repairs, key)
	if len(decision.Repairs) > 0 {
		r.units.repairs[key] = decision.Repairs
	}
	if len(decision.Moves) > 0 {
		r.units.moves.Set(key, decision.Priority)
	} else {
		r.units.moves.Remove(key)
	}
	return decision
}

func (r *Reconciler) probe(ctx context.Context) {
	readers := r.input.readers.List()
	var named, ofServices []secret.Token
	for _, name := range r.facts.Policy.Names {
		switch {
		case name.Current == nil || slices.Contains(readers, *name.Current):
		case rolename.IsOfService(name.Role):
			ofServices = append(ofServices, *name.Current)
		default:
			named = append(named, *name.Current)
		}
	}
	outcome := r.prober.Probe(ctx, tokenhealth.Interest{
		InUse: r.units.cache.Tokens(), Held: r.facts.Policy.Held, Own: append(readers, named...), Named: named, OfServices: ofServices,
		Reader: r.observer.Token(), Suspects: r.suspects(), ServersDown: !r.synced.complete,
	})
	r.units.nextProbe = outcome.Next
	r.units.replanOn(outcome.Changed)
	r.refuse(outcome.DeadOwn)
}

// suspects lists the token of each entry that drifts, and the one that would repair it.
func (r *Reconciler) suspects() (suspects []tokenhealth.Suspect) {
	for unit := range r.units.cache.Differing() {
		for key, difference := range unit.Differences {
			add := func(token secret.Token, due time.Time) {
				if !unit.ReadAt.Before(due) {
					suspects = append(suspects, tokenhealth.Suspect{Token: token, Since: difference.Since, Due: due})
				}
			}
			if token := r.facts.Policy.Token(r.facts.Policy.RoleOf(key, unit.File(key))); token != nil {
				add(*token, plan.DriftDue(r.facts.Writes, unit, key))
			}
			if e := unit.File(key); e != nil {
				add(e.Token, plan.SuspectDue(&r.facts, unit, e))
			}
		}
	}
	return suspects
}

// account takes in what a plan says, of one unit or, with the zero key, of the node.
func (r *Reconciler) account(unit registry.Key, summary plan.Summary, needed []task.Task) {
	for _, token := range r.units.totals.Set(unit, summary) {
		holder, held := r.facts.Policy.Held[token]
		if current := r.facts.Policy.Token(holder.Role); held && (current == nil || token != current.Fingerprint()) {
			r.awaitSync[token], r.out.uses.left[token] = true, true
		}
	}
	r.entries.Set(unit, summary.Entries)
	isNeeded := make(map[task.Task]bool, len(needed))
	for _, t := range needed {
		isNeeded[t] = true
	}
	// In a fight the pause between writes goes on growing.
	r.facts.Retries.Keep(unit, func(t task.Task) bool { return isNeeded[t] || r.fights.On(t, time.Now()) })
}

// datedHeartbeat has a record's own time, and that time on the monotonic clock as of its
// first reading. So no later step of the wall clock makes an old heartbeat look new.
type datedHeartbeat struct{ written, at time.Time }

// readHeartbeats reads the heartbeats that a unit's plan needs.
func (r *Reconciler) readHeartbeats(unit *node.Unit) plan.Heartbeats {
	const longAgo = 24 * time.Hour
	heartbeats, dated := plan.Heartbeats{}, map[registry.Key]datedHeartbeat{}
	for _, check := range plan.HeartbeatsNeeded(&r.facts, unit) {
		beat, known := r.DataDir.Heartbeat(check), r.units.heartbeats[unit.Key][check.Key]
		if beat.At.IsZero() {
			continue
		}
		if !known.written.Equal(beat.At) {
			now := time.Now()
			age := now.Sub(beat.At)
			if age < -time.Second { // it is from before the clock was set back
				age = longAgo
			}
			known = datedHeartbeat{written: beat.At, at: now.Add(-age)}
		}
		beat.At = known.at
		heartbeats[check.Key], dated[check.Key] = beat, known
	}
	delete(r.units.heartbeats, unit.Key)
	if len(dated) > 0 {
		r.units.heartbeats[unit.Key] = dated
	}
	return heartbeats
}
