package orphan

import (
	"maps"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/scope"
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

func (e Evidence) id() evidenceID { return evidenceID{e.kind, e.key.Folded()} }

func (o *Orphan) evidenceID() evidenceID { return evidenceID{o.Kind, o.key.Folded()} }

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

// tracker follows one node's evidence over time.
type tracker struct {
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
func (t *tracker) note(seen *node.Observation, evidence []Evidence) {
	present := make(map[evidenceID]bool, len(evidence))
	for _, e := range evidence {
		present[e.id()] = e.departed || e.kind != CatalogOnly || seen.Local == nil || !seen.Local.ConfigChanged
	}
	whole := seen.Only == nil
	maps.DeleteFunc(t.streaks, func(id evidenceID, run streak) bool {
		// Nomad is consulted only for the whole node.
		return !present[id] && (whole || seen.Only[run.unit] && id.kind != DeadAlloc)
	})
	if seen.Local != nil && seen.Local.Reloading {
		return
	}
	for _, e := range evidence {
		if whole || e.departed {
			t.extend(e, seen.Now)
		}
	}
	// If its owner uses an ID again, the earlier deletes no longer count.
	maps.DeleteFunc(t.deletes, func(id evidenceID, d streak) bool {
		return seen.Now.Sub(d.last) > returnWindow || id.kind == CatalogOnly && seen.Local != nil && seen.Local.Knows(id.key)
	})
}

func (t *tracker) extend(e Evidence, now time.Time) {
	run, running := t.streaks[e.id()]
	if !running {
		run = streak{first: now, unit: e.unit}
	}
	if now.Sub(run.last) >= readingGap {
		run.last, run.count = now, run.count+1
	}
	if t.streaks == nil {
		t.streaks = map[evidenceID]streak{}
	}
	t.streaks[e.id()] = run
}

func (t *tracker) deleted(o *Orphan, now time.Time) {
	if t.deletes == nil {
		t.deletes = map[evidenceID]streak{}
	}
	id := o.evidenceID()
	t.deletes[id] = streak{last: now, count: t.deletes[id].count + 1}
	delete(t.streaks, id)
}

func (t *tracker) due(e Evidence, seen *node.Observation, rules scope.Rules) bool {
	run := t.streaks[e.id()]
	switch {
	case e.kind == Forced:
		return true
	case seen.Local == nil: // a reload does not affect a reading of the catalog and Nomad
		return run.count > 0 && seen.Now.After(run.first) && seen.Now.Sub(run.first) >= grace(rules, e.kind)
	case seen.Local.Reloading:
		return false
	case e.departed: // the readings leave the agent time to delete the row itself
		return run.count >= minReadings
	}
	return run.count >= minReadings && seen.Now.Sub(run.first) >= grace(rules, e.kind)
}
