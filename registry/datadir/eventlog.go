package datadir

import (
	"errors"
	"maps"

	"regkeep/registry"
)

// Event is one write to, or deletion of, an entry's file.
type Event struct {
	Key     registry.Key
	Deleted bool
	// Entry is what was written, or what was deleted. It is nil if the file was
	// replaced before it could be opened.
	Entry *registry.Entry

	file fileID
}

// Unread reports whether the event is a write whose content is lost.
func (e Event) Unread() bool { return !e.Deleted && e.Entry == nil }

// ErrOverflow is returned by EventLog.Next when the kernel dropped events.
var ErrOverflow = errors.New("the kernel dropped file events; raise fs.inotify.max_queued_events")

// EventLog records a mirror's events in the order in which the agent made them.
type EventLog struct {
	mirror     *Mirror
	events     []*Event
	overflowed bool
}

// Record returns the selected entries that match, and a log of every event from
// that same instant on. The log must be closed.
func (m *Mirror) Record(some Selection, match func(*registry.Entry) bool) (registry.Set, *EventLog, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.drain()
	if m.err != nil {
		return nil, nil, m.err
	}
	set := m.pick(some)
	maps.DeleteFunc(set, func(_ registry.Key, e *registry.Entry) bool { return !match(e) })
	log := &EventLog{mirror: m}
	m.logs[log] = true
	return set, log, nil
}

func (m *Mirror) record(file fileID, event *Event) *Event {
	event.file = file
	if event.Entry != nil {
		event.Key = event.Entry.Key
	} else if old := m.files[file]; old != nil {
		event.Key = old.Key
	}
	for log := range m.logs {
		log.events = append(log.events, event)
	}
	return event
}

// Next returns the events since the last call. It does not wait: the kernel
// queues an event before the agent's write returns, so every request that has
// been answered is in the result.
func (l *EventLog) Next() ([]Event, error) {
	l.mirror.mu.Lock()
	defer l.mirror.mu.Unlock()
	l.mirror.drain()
	if l.mirror.closed {
		return nil, ErrClosed
	}
	if l.overflowed {
		return nil, ErrOverflow
	}
	// An entry's file name never changes, so a key that is known from one event
	// holds for all events of that file.
	keys := map[fileID]registry.Key{}
	for _, e := range l.events {
		if e.Key.ID != "" {
			keys[e.file] = e.Key
		}
	}
	events := make([]Event, len(l.events))
	for i, e := range l.events {
		events[i] = *e
		events[i].Key = keys[e.file]
	}
	l.events = nil
	return events, nil
}

// Close stops the recording.
func (l *EventLog) Close() {
	l.mirror.mu.Lock()
	defer l.mirror.mu.Unlock()
	delete(l.mirror.logs, l)
}
