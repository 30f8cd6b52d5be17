package datadir

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"

	"regkeep/registry"
	"regkeep/registry/datadir/internal/capture"
	"regkeep/registry/datadir/internal/inotify"
)

// ErrClosed is returned by a Mirror, and by its logs, once Close has been called.
var ErrClosed = errors.New("regkeep has stopped following the data directory, for a reload or a stop; try again")

// fileID is a file in services/ or checks/.
type fileID struct {
	kind registry.Kind
	name string
}

// Mirror is a copy of the directory's entries, kept current by events.
//
// Each temporary file is opened as the agent creates it, so that a write can be
// read even after a later one has replaced it.
type Mirror struct {
	Dir
	queue   *inotify.Queue
	changed func()
	running sync.WaitGroup
	closing sync.Once

	mu        sync.Mutex
	watches   map[int]registry.Kind
	files     map[fileID]*registry.Entry
	entries   registry.Set
	units     map[registry.Key][]registry.Key // the keys in entries, by registry.UnitKey
	unitsDue  map[registry.Key]bool           // for TakeChanged
	otherDue  bool                            // for TakeChanged
	others    map[fileID]*registry.Entry      // of other namespaces
	broken    map[fileID]error
	replaced  map[fileID]bool // by another program than the agent, unless an event is still to come
	captured  *capture.Files
	renames   map[uint32]*os.File // captured files in mid-rename, by cookie
	logs      map[*EventLog]bool
	overflows int
	err       error // why the copy cannot be trusted
	// closed is set before the descriptors are released. Their numbers may then be any other file's.
	closed bool
}

// Follow starts a mirror. changed is called after events and must not block.
func (d Dir) Follow(changed func()) (*Mirror, error) {
	queue, err := inotify.NewQueue()
	if err != nil {
		return nil, err
	}
	captured, err := capture.Start([]string{d.folder(registry.KindService), d.folder(registry.KindCheck)}, !d.NoRealTime)
	if err != nil {
		queue.Close()
		return nil, err
	}
	m := &Mirror{
		Dir: d, queue: queue, changed: changed,
		files: map[fileID]*registry.Entry{}, entries: registry.Set{}, others: map[fileID]*registry.Entry{}, broken: map[fileID]error{},
		units: map[registry.Key][]registry.Key{}, unitsDue: map[registry.Key]bool{}, replaced: map[fileID]bool{},
		captured: captured, renames: map[uint32]*os.File{}, logs: map[*EventLog]bool{},
	}
	m.rewatch(false)
	if m.err != nil {
		m.Close()
		return nil, m.err
	}
	m.running.Go(func() {
		for queue.Wait() {
			m.mu.Lock()
			m.drain()
			m.mu.Unlock()
		}
	})
	return m, nil
}

// Close stops the mirror. It may be called more than once, and while the mirror is in use.
func (m *Mirror) Close() {
	m.closing.Do(func() {
		m.mu.Lock()
		m.closed, m.err = true, ErrClosed
		m.mu.Unlock()
		m.queue.Interrupt()
		m.running.Wait()
		m.captured.Close()
		m.queue.Close()
		m.dropRenames()
	})
}

// RealTime reports whether files are opened at real-time priority. Without it, on
// a busy machine a write can be replaced before its file is opened.
func (m *Mirror) RealTime() bool { return m.captured.RealTime() }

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
	m.rewatch(m.err != nil)
	if m.err != nil {
		return Contents{}, m.err
	}
	for file := range m.broken {
		m.replaced[file] = true // the fault may have passed
	}
	m.readReplaced()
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
	if m.closed {
		return
	}
	_, m.err = m.queue.Watch(m.Path) // not its writes, since the agent's log may be here
	if m.err != nil {
		return
	}
	watches := map[int]registry.Kind{}
	for _, kind := range kinds {
		id, err := m.queue.WatchWithWrites(m.folder(kind))
		if err == nil {
			err = m.captured.Watch(m.folder(kind))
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
	maps.DeleteFunc(m.broken, func(file fileID, _ error) bool { return file.kind == kind })
	maps.DeleteFunc(m.others, func(file fileID, _ *registry.Entry) bool { return file.kind == kind })
	for file := range m.files {
		if _, listed := slices.BinarySearch(names, file.name); file.kind == kind && !listed {
			m.remove(file)
		}
	}
	for _, name := range names {
		m.load(fileID{kind, name}, nil)
	}
}

// drain handles events until the kernel's queue is empty.
func (m *Mirror) drain() {
	if m.closed {
		return
	}
	events := m.queue.Read()
	if events == nil {
		return
	}
	// A write that was not captured is read from its final name. If a later event
	// for that name turns up before the queue is empty, the content read may be
	// the later one's.
	uncaptured := map[fileID]*Event{}
	for ; events != nil; events = m.queue.Read() {
		for _, event := range events {
			m.handle(event, uncaptured)
		}
	}
	m.readReplaced()
	m.captured.Trim()
	m.changed()
}

func (m *Mirror) handle(event inotify.Event, uncaptured map[fileID]*Event) {
	kind, watched := m.watches[event.Watch]
	file := fileID{kind, event.Name}
	wasOutside := m.outsideUnits(file)
	defer func() {
		m.otherDue = m.otherDue || !watched || event.Kind == inotify.FolderChanged || wasOutside || m.outsideUnits(file)
	}()
	switch {
	case event.Kind == inotify.Overflowed:
		m.overflows++
		for log := range m.logs {
			log.overflowed = true
		}
		m.dropRenames()
		m.rewatch(true)
	case event.Kind == inotify.FolderChanged:
		m.rewatch(false)
	case !watched:
	case temporary(event.Name):
		if event.Kind != inotify.Removed {
			return
		}
		opened := m.captured.Take(event.Name)
		if opened != nil && event.Cookie != 0 {
			m.renames[event.Cookie] = opened
		} else if opened != nil {
			_ = opened.Close()
		}
	case event.Kind == inotify.Written:
		m.replaced[file] = true
	default:
		delete(m.replaced, file)
		if earlier := uncaptured[file]; earlier != nil {
			earlier.Entry = nil
			delete(uncaptured, file)
		}
		if event.Kind == inotify.Removed {
			m.remove(file)
			return
		}
		opened := m.renames[event.Cookie]
		delete(m.renames, event.Cookie)
		if opened != nil && !m.isAt(file, opened) {
			m.replaced[file] = true
		}
		write := m.load(file, opened)
		if opened == nil {
			uncaptured[file] = write
		}
	}
}

// load reads one written file, from its captured descriptor if there is one.
func (m *Mirror) load(file fileID, opened *os.File) *Event {
	e, err := m.readEntry(file.kind, file.name, opened)
	event := m.record(file, &Event{Entry: e})
	m.keep(file, e, err)
	if e != nil && m.files[file] == nil { // of another namespace, or a copy
		event.Entry, event.Key = nil, registry.Key{}
	}
	return event
}

// keep stores the outcome of reading a file.
func (m *Mirror) keep(file fileID, e *registry.Entry, err error) {
	m.forget(file)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		m.broken[file] = err
	case !m.covers(e):
		m.others[file] = e
	case m.entries[e.Key] != nil:
		own, other, isCopy := m.chooseFile(m.entries[e.Key], e)
		m.keep(fileID{e.Kind, other.File}, nil, isCopy)
		if own == e {
			m.keep(file, e, nil)
		}
	default:
		m.files[file] = e
		m.index(e)
	}
}

func (m *Mirror) remove(file fileID) {
	m.record(file, &Event{Entry: m.files[file], Deleted: true})
	m.forget(file)
}

func (m *Mirror) forget(file fileID) {
	if old := m.files[file]; old != nil {
		m.unindex(old)
	}
	delete(m.files, file)
	delete(m.others, file)
	delete(m.broken, file)
}

func (m *Mirror) dropRenames() {
	for _, f := range m.renames {
		_ = f.Close()
	}
	clear(m.renames)
}
