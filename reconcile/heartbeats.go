package reconcile

import (
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/plan"
	"regkeep/registry"
)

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
