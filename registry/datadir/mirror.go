package datadir

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"

	"regkeep/registry"
)

// notice is one event from the kernel.
type notice struct {
	what   happening
	watch  int
	cookie uint32 // ties the two halves of a rename
	name   string
}

type happening int

const (
	created happening = iota
	movedIn
	removed // deleted, or renamed away
	folderChanged
	overflowed
)

// place is a file in services/ or checks/.
type place struct {
	kind registry.Kind
	name string
}

// Mirror is a copy of the directory's entries, kept current by events.
//
// Each temporary file is opened as the agent creates it. That pins the content,
// so that a write can be read even after a later one has replaced it.
type Mirror struct {
	Dir
	notifier *notifier
	changed  func()
	done     chan struct{}

	mu        sync.Mutex
	watches   map[int]registry.Kind
	files     map[place]*registry.Entry
	entries   registry.Set
	units     map[registry.Key][]registry.Key // the keys in entries, by registry.UnitKey
	unitsDue  map[registry.Key]bool           // for TakeChanged
	others    map[place]*registry.Entry       // of other namespaces
	broken    map[place]error
	pins      *pinboard
	renames   map[uint32]*os.File
	tapes     map[*Tape]bool
	overflows int
	err       error // why the copy cannot be trusted
}

// Follow starts a mirror. changed is called after events and must not block.
func (d Dir) Follow(changed func()) (*Mirror, error) {
	n, err := newNotifier()
	if err != nil {
		return nil, err
	}
	pins, err := newPinboard(d, n.stop)
	if err != nil {
		n.close()
		return nil, err
	}
	m := &Mirror{
		Dir: d, notifier: n, changed: changed, done: make(chan struct{}),
		files: map[place]*registry.Entry{}, entries: registry.Set{}, others: map[place]*registry.Entry{}, broken: map[place]error{},
		units: map[registry.Key][]registry.Key{}, unitsDue: map[registry.Key]bool{},
		pins: pins, renames: map[uint32]*os.File{}, tapes: map[*Tape]bool{},
	}
	if m.rewatch(false); m.err != nil {
		close(m.done)
		m.Close()
		return nil, m.err
	}
	go func() {
		defer close(m.done)
		for n.wait() {
			m.mu.Lock()
			m.drain()
			m.mu.Unlock()
		}
	}()
	return m, nil
}

// Close stops the mirror.
func (m *Mirror) Close() {
	m.notifier.interrupt()
	<-m.done
	m.pins.close()
	m.notifier.close()
	m.dropRenames()
}

// RealTime reports whether files are pinned at real-time priority. Without it, a
// busy machine can replace a write before it is pinned.
func (m *Mirror) RealTime() bool { return m.pins.realTime }

// Read returns the entries as of now: every write that the agent has finished
// is in them.
func (m *Mirror) Read() (Contents, error) {
	return m.read(func() registry.Set { return maps.Clone(m.entries) })
}

// read calls entries under mu.
func (m *Mirror) read(entries func() registry.Set) (Contents, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.drain()
	if m.rewatch(m.err != nil); m.err != nil {
		return Contents{}, m.err
	}
	for _, at := range slices.Collect(maps.Keys(m.broken)) {
		m.load(at, nil) // the fault may have passed, or a copy may have finished
	}
	contents := Contents{Entries: entries(), OtherNamespaces: slices.Collect(maps.Values(m.others))}
	for _, err := range m.broken {
		contents.Broken = append(contents.Broken, err.Error())
	}
	slices.Sort(contents.Broken)
	return contents, nil
}

// Overflows counts the times that the kernel dropped events.
func (m *Mirror) Overflows() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.overflows
}

// rewatch follows the folders that exist now, and lists those that are new to
// it, or all of them.
func (m *Mirror) rewatch(all bool) {
	if _, m.err = m.notifier.watch(m.Path); m.err != nil {
		return
	}
	watches := map[int]registry.Kind{}
	for _, kind := range kinds {
		id, err := m.notifier.watch(m.folder(kind))
		if err == nil {
			err = m.pins.watch(m.folder(kind))
		}
		if err == nil {
			watches[id] = kind
		} else if !errors.Is(err, fs.ErrNotExist) {
			m.err = err
		}
		if all || err != nil || m.watches[id] != kind {
			m.relist(kind)
		}
	}
	m.watches = watches
}

func (m *Mirror) relist(kind registry.Kind) {
	names, err := m.list(kind)
	if err != nil {
		m.err = err
		return
	}
	maps.DeleteFunc(m.broken, func(at place, _ error) bool { return at.kind == kind })
	maps.DeleteFunc(m.others, func(at place, _ *registry.Entry) bool { return at.kind == kind })
	for at := range m.files {
		if _, listed := slices.BinarySearch(names, at.name); at.kind == kind && !listed {
			m.remove(at)
		}
	}
	for _, name := range names {
		m.load(place{kind, name}, nil)
	}
}

// drain handles events until the kernel's queue is empty.
func (m *Mirror) drain() {
	// A write that was not pinned is read from its final name. If a later event
	// for that name turns up before the queue is empty, the content read may be
	// the later one's.
	var unpinned map[place]*Event
	for notices := m.notifier.read(); notices != nil; notices = m.notifier.read() {
		if unpinned == nil {
			unpinned = map[place]*Event{}
		}
		for _, n := range notices {
			m.handle(n, unpinned)
		}
	}
	if unpinned != nil {
		m.pins.trim()
		m.changed()
	}
}

func (m *Mirror) handle(n notice, unpinned map[place]*Event) {
	kind, watched := m.watches[n.watch]
	at := place{kind, n.name}
	switch {
	case n.what == overflowed:
		m.overflows++
		for tape := range m.tapes {
			tape.torn = true
		}
		m.dropRenames()
		m.rewatch(true)
	case n.what == folderChanged:
		m.rewatch(false)
	case !watched:
	case temporary(n.name):
		if n.what != removed {
			return
		}
		if pin := m.pins.take(n.name); pin != nil && n.cookie != 0 {
			m.renames[n.cookie] = pin
		} else if pin != nil {
			_ = pin.Close()
		}
	default:
		if earlier := unpinned[at]; earlier != nil {
			earlier.Entry = nil
			delete(unpinned, at)
		}
		if n.what == removed {
			m.remove(at)
			return
		}
		pin := m.renames[n.cookie]
		delete(m.renames, n.cookie)
		if event := m.load(at, pin); pin == nil {
			unpinned[at] = event
		}
	}
}

// load reads one written file, through its pin if it has one.
func (m *Mirror) load(at place, pin *os.File) *Event {
	var e *registry.Entry
	var err error
	if pin != nil {
		e, err = m.readOpen(at.kind, at.name, pin)
	} else {
		e, err = m.readFile(at.kind, at.name)
	}
	event := m.record(at, &Event{Entry: e})
	m.forget(at)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		m.broken[at] = err
	case m.covers(e):
		m.files[at] = e
		m.index(e)
	default:
		m.others[at] = e
		event.Entry, event.Key = nil, registry.Key{}
	}
	return event
}

func (m *Mirror) remove(at place) {
	m.record(at, &Event{Entry: m.files[at], Deleted: true})
	m.forget(at)
}

func (m *Mirror) forget(at place) {
	if old := m.files[at]; old != nil && m.entries[old.Key] == old {
		m.unindex(old)
	}
	delete(m.files, at)
	delete(m.others, at)
	delete(m.broken, at)
}

func (m *Mirror) dropRenames() {
	for _, f := range m.renames {
		_ = f.Close()
	}
	clear(m.renames)
}
