package datadir

import (
	"maps"
	"slices"

	"regkeep/registry"
)

// This file lets a Mirror answer for a few units at a cost that does not grow
// with the number of entries.

// Selection names some entries.
type Selection struct {
	Units   []registry.Key // all entries with one of these as their registry.UnitKey
	Entries []registry.Key // and these, whatever their unit
}

// ReadSome is Read for a selection of the entries.
func (m *Mirror) ReadSome(some Selection) (Contents, error) {
	return m.read(func() registry.Set { return m.pick(some) })
}

// TakeChanged returns the units whose files have changed since the last call. other
// is set if anything else has: the directory itself, or a file that is in no unit. It is
// also set after Close, so that the caller reads, and gets the error.
func (m *Mirror) TakeChanged() (units []registry.Key, other bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.drain()
	units, other = slices.Collect(maps.Keys(m.unitsDue)), m.otherDue || m.closed
	m.unitsDue, m.otherDue = map[registry.Key]bool{}, false
	return units, other
}

func (m *Mirror) outsideUnits(file fileID) bool {
	return m.broken[file] != nil || m.others[file] != nil
}

func (m *Mirror) pick(some Selection) registry.Set {
	set := registry.Set{}
	for _, unit := range some.Units {
		for _, key := range m.units[unit] {
			set[key] = m.entries[key]
		}
	}
	for _, key := range some.Entries {
		if e := m.entries[key]; e != nil {
			set[key] = e
		}
	}
	return set
}

func (m *Mirror) index(e *registry.Entry) {
	unit := registry.UnitKey(e.Key, e.ServiceID)
	m.entries[e.Key], m.units[unit], m.unitsDue[unit] = e, append(m.units[unit], e.Key), true
}

func (m *Mirror) unindex(e *registry.Entry) {
	unit := registry.UnitKey(e.Key, e.ServiceID)
	delete(m.entries, e.Key)
	m.units[unit] = slices.DeleteFunc(m.units[unit], func(key registry.Key) bool { return key == e.Key })
	if len(m.units[unit]) == 0 {
		delete(m.units, unit)
	}
	m.unitsDue[unit] = true
}
