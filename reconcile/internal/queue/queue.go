// Package queue has the controller's two queues of units: Timers for those that
// are due at a time, and Work for those that wait for a write. A unit is in each
// at most once. Neither is safe for concurrent use.
package queue

import (
	"cmp"
	"container/heap"
	"time"

	"regkeep/registry"
)

// ordered is what keyed sorts by.
type ordered[P any] interface{ Compare(P) int }

type item[P any] struct {
	key  registry.Key
	rank P
}

// keyed is a heap whose items can be found by key. The exported methods are for container/heap.
type keyed[P ordered[P]] struct {
	items []item[P]
	index map[registry.Key]int
}

func (h *keyed[P]) Len() int           { return len(h.items) }
func (h *keyed[P]) Less(i, j int) bool { return h.items[i].rank.Compare(h.items[j].rank) < 0 }

func (h *keyed[P]) Swap(i, j int) {
	h.items[i], h.items[j] = h.items[j], h.items[i]
	h.index[h.items[i].key], h.index[h.items[j].key] = i, j
}

func (h *keyed[P]) Push(value any) {
	added := value.(item[P])
	if h.index == nil {
		h.index = map[registry.Key]int{}
	}
	h.index[added.key] = len(h.items)
	h.items = append(h.items, added)
}

func (h *keyed[P]) Pop() any {
	last := h.items[len(h.items)-1]
	h.items = h.items[:len(h.items)-1]
	delete(h.index, last.key)
	if len(h.items) == 0 {
		*h = keyed[P]{} // frees what a large rotation needed
	}
	return last
}

func (h *keyed[P]) set(key registry.Key, rank P) {
	i, ok := h.index[key]
	if !ok {
		heap.Push(h, item[P]{key, rank})
		return
	}
	h.items[i].rank = rank
	heap.Fix(h, i)
}

func (h *keyed[P]) remove(key registry.Key) {
	if i, ok := h.index[key]; ok {
		heap.Remove(h, i)
	}
}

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
	if _, waits := w.byArrival.index[unit]; !waits {
		w.arrivals++
		w.byArrival.set(unit, w.arrivals)
	}
	arrived := w.byArrival.items[w.byArrival.index[unit]].rank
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
