// Package task names the things that regkeep does to an entry, and remembers how
// they went: when to try again, what keeps being undone, and what was just written.
package task

import (
	"maps"
	"time"

	"regkeep/registry"
)

// Action is something that regkeep does. The words appear in the history.
type Action string

// The actions.
const (
	Move       Action = "move"
	Repair     Action = "repair"
	Delete     Action = "delete"
	Register   Action = "register"
	Deregister Action = "deregister"
	Restore    Action = "restore"
	Tombstone  Action = "clear-tombstone"
	ExpireTTL  Action = "expire-ttl"
)

// Task is an action on one entry.
type Task struct {
	Action Action
	Key    registry.Key
	// Unit is the unit whose plan calls for the task, or zero if the node's plan does.
	Unit registry.Key
}

// writtenFor is how long regkeep answers for an entry that it wrote.
const writtenFor = 10 * time.Minute

// Writes has the time of regkeep's last move or delete of each entry.
type Writes map[registry.Key]time.Time

// Note records a write.
func (w Writes) Note(at time.Time, keys ...registry.Key) {
	for _, key := range keys {
		w[key.Folded()] = at
	}
}

// Last returns the zero time for an entry that regkeep has not written lately.
func (w Writes) Last(key registry.Key) time.Time { return w[key.Folded()] }

// Expire forgets old writes.
func (w Writes) Expire(now time.Time) {
	maps.DeleteFunc(w, func(_ registry.Key, at time.Time) bool { return now.Sub(at) > writtenFor })
}

// Earliest returns the earliest of the times that are not zero.
func Earliest(times ...time.Time) (earliest time.Time) {
	for _, t := range times {
		if !t.IsZero() && (earliest.IsZero() || t.Before(earliest)) {
			earliest = t
		}
	}
	return earliest
}

// Later returns the later of two times.
func Later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// Clock is the time of one plan. It collects when the next plan is due.
type Clock struct {
	Now  time.Time
	Next time.Time // zero if nothing is waited for
}

// Reached reports whether a time has come, and else notes it as due.
func (c *Clock) Reached(t time.Time) bool {
	if !c.Now.Before(t) {
		return true
	}
	c.Next = Earliest(c.Next, t)
	return false
}
