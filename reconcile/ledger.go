package reconcile

import (
	"fmt"
	"maps"
	"time"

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

type claimID struct {
	kind OrphanKind
	key  registry.Key
}

func (c claim) id() claimID { return claimID{c.kind, c.key.Folded()} }

// sighting is a run of readings.
type sighting struct {
	first, last time.Time
	count       int
}

// ledger is one node's memory of evidence over time.
type ledger struct {
	sightings map[claimID]sighting
	deletes   map[claimID]sighting
}

// note records one reading. A claim that is not in it starts afresh next time.
func (l *ledger) note(s *scene, claims []claim) {
	if s.local != nil && s.local.unsettled {
		// Such a reading may acquit, but it is no witness for the prosecution.
		made := map[claimID]bool{}
		for _, c := range claims {
			made[c.id()] = true
		}
		maps.DeleteFunc(l.sightings, func(id claimID, _ sighting) bool { return !made[id] })
		return
	}
	next := make(map[claimID]sighting, len(claims))
	for _, c := range claims {
		seen, ok := l.sightings[c.id()]
		if !ok {
			seen.first = s.now
		}
		if s.now.Sub(seen.last) >= readingGap {
			seen.last, seen.count = s.now, seen.count+1
		}
		next[c.id()] = seen
	}
	l.sightings = next
	// An ID that its owner uses again is a new life, not a return.
	maps.DeleteFunc(l.deletes, func(id claimID, d sighting) bool {
		return s.now.Sub(d.last) > returnWindow || id.kind == CatalogOnly && s.local != nil && s.local.knows(id.key)
	})
}

// interrupt breaks every run of readings, because one could not be taken.
func (l *ledger) interrupt() { l.sightings = nil }

func (l *ledger) deleted(o *Orphan, now time.Time) {
	if l.deletes == nil {
		l.deletes = map[claimID]sighting{}
	}
	id := claimID{o.Kind, o.key.Folded()}
	l.deletes[id] = sighting{last: now, count: l.deletes[id].count + 1}
	delete(l.sightings, id)
}

func (l *ledger) due(c claim, s *scene, rules Rules) bool {
	seen := l.sightings[c.id()]
	switch {
	case c.kind == Forced:
		return true
	case s.local == nil: // no reload can fool a reading of the catalog and Nomad
		return seen.count > 0 && s.now.After(seen.first) && s.now.Sub(seen.first) >= rules.grace(c.kind)
	case s.local.unsettled:
		return false
	case c.departed: // the readings leave the agent time to delete the row itself
		return seen.count >= minReadings
	}
	return seen.count >= minReadings && s.now.Sub(seen.first) >= rules.grace(c.kind)
}

// planOrphans turns claims into orphans, one for each entry. It is pure.
func planOrphans(s *scene, claims []claim, l *ledger, rules Rules) []*Orphan {
	var orphans []*Orphan
	byKey := map[registry.Key]*Orphan{}
	for _, c := range claims {
		o := byKey[c.key]
		if o == nil {
			o = describe(s, c)
			byKey[c.key], orphans = o, append(orphans, o)
		}
		if !l.due(c, s, rules) {
			continue
		}
		if o.Result == Waiting {
			o.Kind, o.Evidence, o.Result, o.onAbsence = c.kind, c.evidence, Planned, c.onAbsence
		} else {
			o.Evidence, o.onAbsence = o.Evidence+"; "+c.evidence, o.onAbsence && c.onAbsence
		}
		if returns := l.deletes[c.id()].count; returns >= maxReturns && !c.departed {
			o.Result = CameBack
			o.Detail = fmt.Sprintf("it was removed %d times and keeps coming back; find what registers it, or -exclude it", returns)
		}
	}
	return orphans
}

func describe(s *scene, c claim) *Orphan {
	o := &Orphan{Kind: c.kind, Node: s.node, Evidence: c.evidence, Result: Waiting, key: c.key, onAbsence: c.onAbsence}
	o.atAgent = s.local != nil && s.local.agent.Has(c.key)
	view := s.catalog.View
	if o.atAgent && !view.Has(c.key) {
		view = s.local.agent
	}
	var checks []*registry.Check
	switch c.key.Kind {
	case registry.KindService:
		service := view.Service(c.key.ID)
		o.ServiceID, o.Name, o.Row, checks = service.ID, service.Name, service.Raw, view.ChecksOf(service.ID)
	case registry.KindCheck:
		check := view.Check(c.key.ID)
		o.CheckID, o.Name, o.Row, o.checkIDs = check.ID, check.Name, check.Printable(), []string{check.ID}
	default:
		o.Name, o.Row, checks = s.node, s.catalog.Node.Raw, view.Checks
		for _, service := range view.Services {
			o.Services = append(o.Services, service.Raw)
		}
	}
	for _, check := range checks {
		o.Checks, o.checkIDs = append(o.Checks, check.Printable()), append(o.checkIDs, check.ID)
	}
	return o
}

// capDeletes holds back every delete that rests on absence alone if there are too
// many: a Nomad that has lost its state finds no allocation at all. Those still
// in their grace count too, or a flood would pass as a trickle. It returns the
// reason, or "".
func capDeletes(orphans []*Orphan, limit int) string {
	count := 0
	for _, o := range orphans {
		if o.onAbsence {
			count++
		}
	}
	if count <= limit {
		return ""
	}
	reason := ""
	for _, o := range orphans {
		if o.onAbsence && o.Result == Planned {
			reason = fmt.Sprintf("%d deletes rest on absence alone, more than -max-deletes %d, so none of them is made; check the evidence, then raise the limit", count, limit)
			o.Result, o.Detail = Capped, reason
		}
	}
	return reason
}
