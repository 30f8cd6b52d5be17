package orphan

import (
	"maps"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/scope"
	"regkeep/registry"
)

const (
	// A reload empties the agent's lists for some tens of milliseconds. However
	// short the grace, evidence must hold on several readings, spaced apart.
	minReadings = 3
	readingGap  = 100 * time.Millisecond
	// readEvery is the pace of readings during a grace.
	readEvery = 200 * time.Millisecond

	// An entry deleted maxReturns times, each within returnWindow of the last,
	// is left alone until that window has passed.
	maxReturns   = 3
	returnWindow = time.Hour
)

type evidenceID struct {
	kind Kind
	key  registry.Key
}

func (c Evidence) id() evidenceID { return evidenceID{c.kind, c.key.Folded()} }

func grace(rules scope.Rules, kind Kind) time.Duration {
	if kind == CatalogOnly {
		return scope.ShortGrace(rules)
	}
	return scope.LongGrace(rules)
}

// streak is a run of readings that all gave one piece of evidence, or a run of deletes.
type streak struct {
	first, last time.Time
	count       int
	unit        registry.Key
}

// Tracker follows one node's evidence over time.
type Tracker struct {
	streaks map[evidenceID]streak
	deletes map[evidenceID]streak
}

// note records one reading. Evidence that the reading could have shown, and does not,
// starts afresh next time.
//
// A reading in a reload can break a streak, but never adds to one. While reloads follow
// one another, the entries that the agent loads last can be missing from every reading.
// So a change among the configured entries restarts each streak that rests on the agent's
// lists alone. A reading of some units adds only to the streaks of entries that the intent
// log saw being deregistered.
func (l *Tracker) note(s *node.Observation, evidence []Evidence) {
	present := make(map[evidenceID]bool, len(evidence))
	for _, c := range evidence {
		present[c.id()] = c.departed || c.kind != CatalogOnly || s.Local == nil || !s.Local.ConfigChanged
	}
	whole := s.Only == nil
	maps.DeleteFunc(l.streaks, func(id evidenceID, run streak) bool {
		// Nomad is consulted only for the whole node.
		return !present[id] && (whole || s.Only[run.unit] && id.kind != DeadAlloc)
	})
	if s.Local != nil && s.Local.Reloading {
		return
	}
	for _, c := range evidence {
		if whole || c.departed {
			l.extend(c, s.Now)
		}
	}
	// If its owner uses an ID again, the earlier deletes no longer count.
	maps.DeleteFunc(l.deletes, func(id evidenceID, d streak) bool {
		return s.Now.Sub(d.last) > returnWindow || id.kind == CatalogOnly && s.Local != nil && s.Local.Knows(id.key)
	})
}

func (l *Tracker) extend(c Evidence, now time.Time) {
	run, running := l.streaks[c.id()]
	if !running {
		run = streak{first: now, unit: c.unit}
	}
	if now.Sub(run.last) >= readingGap {
		run.last, run.count = now, run.count+1
	}
	if l.streaks == nil {
		l.streaks = map[evidenceID]streak{}
	}
	l.streaks[c.id()] = run
}

// interrupt breaks every streak, because a reading could not be taken.
func (l *Tracker) interrupt() { l.streaks = nil }

func (l *Tracker) deleted(o *Orphan, now time.Time) {
	if l.deletes == nil {
		l.deletes = map[evidenceID]streak{}
	}
	id := evidenceID{o.Kind, o.key.Folded()}
	l.deletes[id] = streak{last: now, count: l.deletes[id].count + 1}
	delete(l.streaks, id)
}

func (l *Tracker) due(c Evidence, s *node.Observation, rules scope.Rules) bool {
	seen := l.streaks[c.id()]
	switch {
	case c.kind == Forced:
		return true
	case s.Local == nil: // no reload can fool a reading of the catalog and Nomad
		return seen.count > 0 && s.Now.After(seen.first) && s.Now.Sub(seen.first) >= grace(rules, c.kind)
	case s.Local.Reloading:
		return false
	case c.departed: // the readings leave the agent time to delete the row itself
		return seen.count >= minReadings
	}
	return seen.count >= minReadings && s.Now.Sub(seen.first) >= grace(rules, c.kind)
}
