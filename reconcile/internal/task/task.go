// Package task names the things that regkeep does to an entry, and remembers how
// they went: when to try again, what keeps being undone, and what was just written.
package task

import "regkeep/registry"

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
