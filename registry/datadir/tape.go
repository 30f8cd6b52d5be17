package datadir

import (
	"errors"

	"regkeep/registry"
)

// Event is one write to, or deletion of, an entry's file.
type Event struct {
	Key     registry.Key
	Deleted bool
	// Entry is what was written, or what was deleted. It is nil if the file was
	// replaced before it could be opened.
	Entry *registry.Entry

	at place
}

// Unread reports whether the event is a write whose content is lost.
func (e Event) Unread() bool { return !e.Deleted && e.Entry == nil }

// ErrOverflow is returned by Tape.Next when the kernel dropped events.
var ErrOverflow = errors.New("the kernel dropped file events; raise fs.inotify.max_queued_events")

// Tape records a mirror's events in the order in which the agent made them.
type Tape struct {
	mirror *Mirror
	events []*Event
	torn   bool
}

// Record returns the entries that match, and a tape of all that happens from
// that same instant on. The tape must be closed.
func (m *Mirror) Record(match func(*registry.Entry) bool) (registry.Set, *Tape, error) {
	return m.startRecording(func() registry.Set { return m.entries }, match)
}

// RecordSome is Record, if all entries that match are in the selection.
func (m *Mirror) RecordSome(some Selection, match func(*registry.Entry) bool) (registry.Set, *Tape, error) {
	return m.startRecording(func() registry.Set { return m.pick(some) }, match)
}

// startRecording calls candidates under mu.
func (m *Mirror) startRecording(candidates func() registry.Set, match func(*registry.Entry) bool) (registry.Set, *Tape, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.drain(); m.err != nil {
		return nil, nil, m.err
	}
	set := registry.Set{}
	for key, e := range candidates() {
		if match(e) {
			set[key] = e
		}
	}
	tape := &Tape{mirror: m}
	m.tapes[tape] = true
	return set, tape, nil
}

func (m *Mirror) record(at place, event *Event) *Event {
	event.at = at
	if event.Entry != nil {
		event.Key = event.Entry.Key
	} else if old := m.files[at]; old != nil {
		event.Key = old.Key
	}
	for tape := range m.tapes {
		tape.events = append(tape.events, event)
	}
	return event
}

// Next returns the events since the last call. It does not wait: the kernel
// queues an event before the agent's write returns, so every request that has
// been answered is in the result.
func (t *Tape) Next() ([]Event, error) {
	t.mirror.mu.Lock()
	defer t.mirror.mu.Unlock()
	if t.mirror.drain(); t.torn {
		return nil, ErrOverflow
	}
	// A file keeps its name for life, so one event that names the entry names
	// it for the others.
	keys := map[place]registry.Key{}
	for _, e := range t.events {
		if e.Key.ID != "" {
			keys[e.at] = e.Key
		}
	}
	events := make([]Event, len(t.events))
	for i, e := range t.events {
		events[i] = *e
		events[i].Key = keys[e.at]
	}
	t.events = nil
	return events, nil
}

// Close stops the recording.
func (t *Tape) Close() {
	t.mirror.mu.Lock()
	defer t.mirror.mu.Unlock()
	delete(t.mirror.tapes, t)
}
