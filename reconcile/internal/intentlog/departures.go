package intentlog

import (
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
)

// A departure is kept for at least departedMin, since a lagging reading of the
// catalog may not show its row yet, and at most for departedMax.
const (
	departedMin = 10 * time.Second
	departedMax = 24 * time.Hour
)

// departure is what this process knows of an entry in the log's Departed table.
type departure struct {
	unit    registry.Key // zero if unknown
	rowGone bool         // at the last reading that covered it
}

func (s *Syncer) depart(key, unit registry.Key, now time.Time) {
	s.Log.Entries.Delete(key)
	s.outdate(key, nil)
	s.Log.Departed.Put(key, now)
	s.departures[key] = departure{unit: unit}
}

// Departures is what the log says of deregistrations.
type Departures struct {
	// Keys has the folded keys of the entries that the log saw being deregistered.
	Keys map[registry.Key]bool
	// LastCompleted is the time of the latest of those whose row is gone.
	LastCompleted time.Time
}

// Departures ends the departures that a reading has settled, and returns the rest.
func (s *Syncer) Departures(o *node.Observation) Departures {
	all := Departures{Keys: map[registry.Key]bool{}}
	kept := map[registry.Key]departure{}
	for key, at := range s.Log.Departed.All() {
		d := s.departures[key]
		if o.Catalog != nil && (o.Covers(d.unit) || o.Catalog.Has(key)) {
			d.rowGone = !o.Catalog.Has(key)
		}
		if d.rowGone && at.After(all.LastCompleted) {
			all.LastCompleted = at
		}
		switch age := o.Now.Sub(at); {
		case o.Local.Knows(key):
			s.Log.Departed.Delete(key)
		case age > departedMax, age > departedMin && d.rowGone:
			s.Log.Departed.Expire(key)
		default:
			all.Keys[key.Folded()], kept[key] = true, d
		}
	}
	s.departures = kept
	return all
}
