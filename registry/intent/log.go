// Package intent is the intent log: what is registered on this node, which
// tokens regkeep has held, what is still to be finished, and why it acted.
//
// The log is one bbolt file, read whole at Open and then served from memory.
// Changes gather until Flush writes them in one transaction, so a crash loses
// only what came after the last Flush. A Flush that fails, on a full disk, keeps
// its changes for the next one. A Flush with no changes writes nothing.
//
// Each Table is a bucket, whose keys and values are JSON. In the bucket history the keys
// count up, and meta has the format and the Owner under plain keys.
//
// The file holds definitions, check headers included, but never a token. A
// damaged file is set aside, never deleted; a newer format is left untouched.
package intent

import (
	"bytes"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

// Record is an entry as it was last seen in the data directory.
type Record struct {
	Definition json.RawMessage    `json:"definition"`
	Token      secret.Fingerprint `json:"token"`
	// Lost is set from the loss of the data directory until the entry is back.
	Lost time.Time `json:"lost,omitzero"`
	// LostAlone is set for a check that was lost while its service kept its file.
	LostAlone bool `json:"lost_alone,omitempty"`
	// Leftover is since when an entry has had a file although the agent does not hold it.
	Leftover time.Time `json:"leftover,omitzero"`
	// Moved is when the entry came to this token from another.
	Moved time.Time `json:"moved,omitzero"`
	// Unexplained is set if it left one of regkeep's tokens for an unknown one while
	// the log was not being written.
	Unexplained bool `json:"unexplained,omitempty"`
}

// Applied is a declaration as it was last sent to the agent.
type Applied struct {
	registry.Declaration
	Token secret.Fingerprint `json:"token"`
	// Role names the token whose directory declares it. It is empty for the registration token.
	Role string `json:"role,omitempty"`
	// Pending is set from before the request until it is known to have arrived.
	Pending bool `json:"pending,omitempty"`
	// Moved is when the agent last accepted it.
	Moved time.Time `json:"moved,omitzero"`
	// Earlier has, while it is pending, the other bodies that the agent may be
	// running: the last that it accepted, then those sent since.
	Earlier []json.RawMessage `json:"earlier,omitempty"`
	// Creates is set on a first registration of an ID that nobody held.
	Creates bool `json:"creates,omitempty"`
	// Unaccepted has, while it is pending, those of its IDs that the agent has never accepted from this name.
	Unaccepted []registry.Key `json:"unaccepted,omitempty"`
}

// Accepted lists the IDs that the agent is known to have accepted from this declaration's
// name, in this version or an earlier one. It owns those and no others.
func (a Applied) Accepted() []registry.Key {
	if a.Pending && a.Token == "" {
		return nil
	}
	return slices.DeleteFunc(a.Keys(), func(key registry.Key) bool { return slices.Contains(a.Unaccepted, key) })
}

// SentEarlier reports whether a body is among the Earlier ones.
func (a Applied) SentEarlier(body json.RawMessage) bool {
	return slices.ContainsFunc(a.Earlier, func(earlier json.RawMessage) bool { return bytes.Equal(earlier, body) })
}

// MayBeRegistered is false for a declaration of which the agent has accepted no version. Whatever
// holds its ID is then someone else's, unless the ID was free and a crash hid the agent's answer.
func (a Applied) MayBeRegistered() bool { return !a.Pending || a.Token != "" || a.Creates }

// Deadline is the true state of a TTL timer that a move restarted.
type Deadline struct {
	Since time.Time     `json:"since"` // the owner's last heartbeat or registration
	TTL   time.Duration `json:"ttl"`
	Moved time.Time     `json:"moved"` // no earlier than the end of the last move
	// Unrecorded is set if heartbeats leave no file, so that only the agent can tell a lapse.
	Unrecorded bool `json:"unrecorded,omitempty"`
}

// Untied is a nested sidecar that was moved on its own, which the agent does not deregister with its parent.
type Untied struct {
	Definition json.RawMessage `json:"definition"`
	// Certain is false if the agent does not record which sidecars are nested.
	Certain bool `json:"certain,omitempty"`
}

// Tombstone is a deleted row whose ID the agent may still be trying to deregister.
type Tombstone struct {
	Checks []string  `json:"checks,omitempty"`
	Since  time.Time `json:"since"`
}

// Holder says which named token a token of regkeep's is, or was, and since when.
type Holder struct {
	Role  string    `json:"role"`
	Since time.Time `json:"since"`
}

// Slot is the token that regkeep last put in one of the Consul agent's slots.
type Slot struct {
	Role  string             `json:"role"`
	Token secret.Fingerprint `json:"token"`
}

// Eviction is an operator's order to move one entry off a living token.
type Eviction struct {
	Token secret.Fingerprint `json:"token"`
	To    string             `json:"to,omitempty"` // a name in the settings; if empty, the adoption rules choose
	Until time.Time          `json:"until"`
}

// WallClock is the key of the one row of Log.Clock.
const WallClock = "wall"

// ClockMark says whether the times in the log and of files can be compared with the clock.
type ClockMark struct {
	// Boot is the wall clock less the time since boot. It changes with a step, and with a boot.
	Boot time.Time `json:"boot"`
	// Stepped is when Boot was last seen to have changed.
	Stepped time.Time `json:"stepped,omitzero"`
}

// Owner names the node and the data directory that the log belongs to.
type Owner struct {
	Node    string           `json:"node"`
	DataDir datadir.Identity `json:"data_dir"`
}

// Log is safe for concurrent use.
type Log struct {
	Entries    *Table[registry.Key, Record]
	Declared   *Table[registry.Key, Applied]
	Departed   *Table[registry.Key, time.Time] // deregistered, and not yet confirmed gone
	Deadlines  *Table[registry.Key, Deadline]
	Tombstones *Table[registry.Key, Tombstone]
	Untied     *Table[registry.Key, Untied]
	Clock      *Table[string, ClockMark]
	// Held has the registration tokens, and Named those of other names. A release that
	// knows no names thus takes the latter for someone else's, and leaves their entries alone.
	Held  *Table[secret.Fingerprint, time.Time]
	Named *Table[secret.Fingerprint, Holder]
	Slots *Table[string, Slot]

	Workloads *Table[secret.Fingerprint, Workload]
	Accessors *Table[secret.Fingerprint, Accessor]
	Evictions *Table[registry.Key, Eviction]
	Deleted   *Table[registry.Key, Deleted]
	Withdrawn *Table[secret.Fingerprint, Withdrawal]
	// Rights has what Consul last said that the tokens of others may do, as far as their entries use it.
	Rights *Table[secret.Fingerprint, []consul.Right]
	// Spared has the folded keys of the entries that were put back, and until when they are not deleted.
	Spared *Table[registry.Key, time.Time]

	path   string
	tables []bucket

	// write is held for the whole of a Flush, mu only around memory.
	write sync.Mutex
	disk
	mu         sync.Mutex
	owner      Owner
	events     []Event // not yet written
	needsWrite bool    // without it a Flush leaves the changes of Note and Expire for later
	notes      []string
}

// InMemory returns a log that is never written, for commands without state.
func InMemory() *Log {
	l := &Log{}
	l.Entries = newTable[registry.Key, Record](l, "entries")
	l.Declared = newTable[registry.Key, Applied](l, "declared")
	l.Departed = newTable[registry.Key, time.Time](l, "departed")
	l.Deadlines = newTable[registry.Key, Deadline](l, "deadlines")
	l.Tombstones = newTable[registry.Key, Tombstone](l, "tombstones")
	l.Untied = newTable[registry.Key, Untied](l, "untied")
	l.Clock = newTable[string, ClockMark](l, "clock")
	l.Held = newTable[secret.Fingerprint, time.Time](l, "held")
	l.Named = newTable[secret.Fingerprint, Holder](l, "named")
	l.Slots = newTable[string, Slot](l, "slots")
	l.Workloads = newTable[secret.Fingerprint, Workload](l, "workloads")
	l.Accessors = newTable[secret.Fingerprint, Accessor](l, "accessors")
	l.Evictions = newTable[registry.Key, Eviction](l, "evictions")
	l.Deleted = newTable[registry.Key, Deleted](l, "deleted")
	l.Withdrawn = newTable[secret.Fingerprint, Withdrawal](l, "withdrawn")
	l.Rights = newTable[secret.Fingerprint, []consul.Right](l, "rights")
	l.Spared = newTable[registry.Key, time.Time](l, "spared")
	return l
}

// Owner returns the zero Owner for a new log.
func (l *Log) Owner() Owner {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.owner
}

// SetDataDir records the data directory's identity.
func (l *Log) SetDataDir(identity datadir.Identity) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.owner.DataDir != identity {
		l.owner.DataDir, l.needsWrite = identity, true
	}
}

// Bind ties the log to a node. A log that belongs to another node, as one does
// in a cloned image, is set aside and this one starts empty.
func (l *Log) Bind(node string) error {
	l.write.Lock()
	defer l.write.Unlock()
	owner := l.Owner()
	if owner.Node == node {
		return nil
	}
	if owner.Node != "" {
		if err := l.setAside("other-node", "it belongs to "+owner.Node); err != nil {
			return err
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if owner.Node != "" {
		for _, t := range l.tables {
			t.reset()
		}
	}
	l.owner, l.needsWrite = Owner{Node: node}, true
	return nil
}

// Notes returns, once, a message for each file that was set aside.
func (l *Log) Notes() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	notes := l.notes
	l.notes = nil
	return notes
}
