// Package task names the things that regkeep does to an entry, and remembers how
// they went: when to try again, what keeps being undone, and what was just written.
package task

import (
	"maps"
	"time"

	"golang.org/x/sync/errgroup"

	"regkeep/registry"
	"regkeep/tokens/wait"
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
	Extend     Action = "extend"
)

// Events that appear in the history beside the actions.
const (
	Yield       Action = "yield"       // the owner wrote during a move
	NotExpired  Action = "not-expired" // no heartbeat was seen, and none could have been
	NotRestored Action = "not-restored"
	DataDirLost Action = "data-dir-lost"
)

// Task is an action on one entry.
type Task struct {
	Action Action
	Key    registry.Key
	// Unit is the unit whose plan calls for the task, or zero if the node's plan does.
	Unit registry.Key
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
	c.Next = wait.Earliest(c.Next, t)
	return false
}

// writtenFor is how long regkeep answers for an entry that it wrote.
const writtenFor = 10 * time.Minute

// Writes has the time of regkeep's last move, registration or delete of each entry.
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

// ForEach calls f on every item in order, some at a time.
func ForEach[T any](items []T, atOnce int, f func(i int, item T)) {
	var group errgroup.Group
	group.SetLimit(atOnce)
	for i, item := range items {
		group.Go(func() error {
			f(i, item)
			return nil
		})
	}
	_ = group.Wait()
}
