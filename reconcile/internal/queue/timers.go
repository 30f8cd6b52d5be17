package queue

import (
	"time"

	"regkeep/registry"
)

// Timers has a time for each unit.
type Timers struct{ heap keyed[time.Time] }

// Set replaces a unit's time. The zero time removes it.
func (t *Timers) Set(unit registry.Key, due time.Time) {
	if due.IsZero() {
		t.heap.remove(unit)
	} else {
		t.heap.set(unit, due)
	}
}

// Next returns the earliest time, or zero if there is none.
func (t *Timers) Next() time.Time {
	if t.heap.Len() == 0 {
		return time.Time{}
	}
	return t.heap.items[0].rank
}

// TakeDue removes and returns the units whose time has come.
func (t *Timers) TakeDue(now time.Time) (units []registry.Key) {
	for t.heap.Len() > 0 && !t.Next().After(now) {
		unit := t.heap.items[0].key
		t.heap.remove(unit)
		units = append(units, unit)
	}
	return units
}
