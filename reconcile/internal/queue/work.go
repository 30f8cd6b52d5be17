package queue

import (
	"cmp"
	"time"

	"regkeep/registry"
)

// Class says why a unit needs a write.
type Class int

// The classes, the most urgent first.
const (
	Drift     Class = iota // the catalog is wrong
	DeadToken              // it will be wrong at the next change of health
	OldToken               // the token still works
)

// Priority orders units by class, and within a class by the age of their token.
type Priority struct {
	Class      Class
	TokenSince time.Time
}

// Compare puts the more urgent first.
func (p Priority) Compare(other Priority) int {
	return cmp.Or(cmp.Compare(p.Class, other.Class), p.TokenSince.Compare(other.TokenSince))
}

type arrival uint64

func (a arrival) Compare(other arrival) int { return cmp.Compare(a, other) }

type urgency struct {
	priority Priority
	arrival  arrival
}

func (u urgency) Compare(other urgency) int {
	return cmp.Or(u.priority.Compare(other.priority), u.arrival.Compare(other.arrival))
}

// fairTurn is how often the unit that has waited longest goes first, whatever its
// priority. So no stream of urgent units keeps another waiting for ever.
const fairTurn = 4

// Work has the units that wait for a write.
type Work struct {
	byUrgency keyed[urgency]
	byArrival keyed[arrival]
	arrivals  arrival
	taken     int
}

// Len is the number of units that wait.
func (w *Work) Len() int { return w.byArrival.Len() }

// Set adds a unit, or gives one that waits a new priority.
func (w *Work) Set(unit registry.Key, priority Priority) {
	arrived, waits := w.byArrival.get(unit)
	if !waits {
		w.arrivals++
		arrived = w.arrivals
		w.byArrival.set(unit, arrived)
	}
	w.byUrgency.set(unit, urgency{priority, arrived})
}

// Remove takes a unit out, if it waits.
func (w *Work) Remove(unit registry.Key) {
	w.byUrgency.remove(unit)
	w.byArrival.remove(unit)
}

// Take removes and returns the next unit. The queue must not be empty.
func (w *Work) Take() registry.Key {
	w.taken++
	unit := w.byUrgency.items[0].key
	if w.taken%fairTurn == 0 {
		unit = w.byArrival.items[0].key
	}
	w.Remove(unit)
	return unit
}
