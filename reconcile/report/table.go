package report

import (
	"slices"
	"sync"

	"regkeep/registry"
)

// Table has the status of every entry, by unit. One goroutine sets and commits;
// any may list.
type Table struct {
	changes map[registry.Key][]EntryStatus
	cleared bool

	mu        sync.Mutex
	committed map[registry.Key][]EntryStatus
}

// Set replaces a unit's entries at the next Commit.
func (t *Table) Set(unit registry.Key, entries []EntryStatus) {
	if t.changes == nil {
		t.changes = map[registry.Key][]EntryStatus{}
	}
	t.changes[unit] = entries
}

// Clear removes, at the next Commit, all that was set before.
func (t *Table) Clear() { t.changes, t.cleared = nil, true }

// Commit makes the changes visible, all at once.
func (t *Table) Commit() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.cleared || t.committed == nil {
		t.committed = make(map[registry.Key][]EntryStatus, len(t.changes))
	}
	for unit, entries := range t.changes {
		t.committed[unit] = entries
		if len(entries) == 0 {
			delete(t.committed, unit)
		}
	}
	t.changes, t.cleared = nil, false
}

// List returns the committed entries, in key order.
func (t *Table) List() []EntryStatus {
	var all []EntryStatus
	t.mu.Lock()
	for _, entries := range t.committed {
		all = append(all, entries...)
	}
	t.mu.Unlock()
	slices.SortFunc(all, func(a, b EntryStatus) int { return a.Compare(b.Key) })
	return all
}
