package intent

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

const (
	// maxEvents bounds the history; older events are dropped.
	maxEvents = 10000
	// An event's ID and reason are shortened to these many bytes.
	maxEventID     = 1 << 10
	maxEventReason = 2 << 10
)

var historyBucket = []byte("history")

// Event is one action with its reason. It is recorded before it is carried out;
// if it then fails, a second event says so.
type Event struct {
	Time   time.Time          `json:"time"`
	Action string             `json:"action"`
	Kind   string             `json:"kind,omitempty"` // service, check or token
	ID     string             `json:"id,omitempty"`
	Reason string             `json:"reason"`
	Token  secret.Fingerprint `json:"token,omitempty"`
	Role   string             `json:"role,omitempty"` // the token's name
	// Accessor is the token's, if it was ever seen alive.
	Accessor string `json:"accessor,omitempty"`
}

// Append adds an event, to be written by the next Flush.
func (l *Log) Append(event Event) {
	event = stamped(event)
	event.Accessor = l.AccessorOf(event.Token)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.events, l.needsWrite = last(append(l.events, event), maxEvents), true
}

// stamped returns the event as it is stored.
func stamped(event Event) Event {
	event.Time = time.Now().UTC()
	event.ID, event.Reason = registry.Shorten(event.ID, maxEventID), registry.Shorten(event.Reason, maxEventReason)
	return event
}

func last(events []Event, n int) []Event { return events[max(0, len(events)-n):] }

// History returns the latest n events, oldest first.
func (l *Log) History(n int) (events []Event, err error) {
	l.write.Lock()
	defer l.write.Unlock()
	if l.db != nil && l.db.isAsLeft(l.written) {
		err = l.db.view(func(tx *bolt.Tx) (err error) { events, err = readEvents(tx, n); return err })
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	events = last(append(events, l.events...), n)
	for i, event := range events { // a token is minted before its accessor is known
		events[i].Accessor = cmp.Or(event.Accessor, l.Accessors.rows[event.Token].ID)
	}
	return events, err
}

// ReadHistory is History for a state directory whose daemon is not running. If one has the
// file open after all, the error is ErrLocked.
func ReadHistory(stateDir string, n int) (events []Event, err error) {
	path := filepath.Join(stateDir, fileName)
	err = inspect(path, func(tx *bolt.Tx) (err error) { events, err = readEvents(tx, n); return err })
	if errors.Is(err, errDamaged) {
		err = fmt.Errorf("%s: %w; the daemon sets it aside when it starts", path, err)
	} else if errors.Is(err, bolterrors.ErrTimeout) {
		err = fmt.Errorf("%s: %w", path, ErrLocked)
	}
	return events, err
}

func readEvents(tx *bolt.Tx, n int) ([]Event, error) {
	b := tx.Bucket(historyBucket)
	if b == nil {
		return nil, nil
	}
	var events []Event
	c := b.Cursor()
	for key, value := c.Last(); key != nil && len(events) < n; key, value = c.Prev() {
		var event Event
		if err := json.Unmarshal(value, &event); err != nil {
			return nil, fmt.Errorf("%w: %w", errDamaged, err)
		}
		events = append(events, event)
	}
	slices.Reverse(events)
	return events, nil
}

func writeEvents(tx *bolt.Tx, events []Event) error {
	b, err := tx.CreateBucketIfNotExists(historyBucket)
	if err != nil {
		return err
	}
	b.FillPercent = 1 // keys only ever grow
	key := func(n uint64) []byte { return binary.BigEndian.AppendUint64(nil, n) }
	for _, event := range events {
		value, err := json.Marshal(event)
		if err != nil {
			return err
		}
		n, err := b.NextSequence()
		if err != nil {
			return err
		}
		err = b.Put(key(n), value)
		if err == nil && n > maxEvents {
			err = b.Delete(key(n - maxEvents))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
