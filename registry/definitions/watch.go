package definitions

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"time"

	"github.com/fsnotify/fsnotify"

	"regkeep/registry"
)

const (
	// A reading waits until the directory has been quiet this long, so that a
	// write in place can finish, but no longer than maxDelay.
	quiet    = 150 * time.Millisecond
	maxDelay = time.Second
	// poll is how often the paths that send no events are looked at: the
	// directory's own, and links that lead out of it.
	poll = 750 * time.Millisecond
	// slowPoll is how often all files are, for file systems that send no events.
	slowPoll = 15 * time.Second
)

// Watch calls changed with the result of Load, once at the start and then
// whenever it is another. It returns when ctx ends. A result must not be modified.
func Watch(ctx context.Context, dir string, changed func(*registry.Declarations)) {
	w := watcher{dir: dir}
	var events <-chan fsnotify.Event
	var overflows <-chan error
	if notifier, err := fsnotify.NewWatcher(); err == nil {
		defer notifier.Close()
		w.notifier, events, overflows = notifier, notifier.Events, notifier.Errors
	}
	fast, slow, due := time.NewTicker(poll), time.NewTicker(slowPoll), time.NewTimer(0)
	defer fast.Stop()
	defer slow.Stop()
	defer due.Stop()

	var last *registry.Declarations
	deadline := time.Now() // zero while no reading is due
	for {
		var stale bool
		select {
		case <-ctx.Done():
			return
		case <-due.C:
			deadline = time.Time{}
			w.aim() // first, so that a change during the reading brings another
			if next := Load(dir); !reflect.DeepEqual(next, last) {
				last = next
				changed(next)
			}
		case <-overflows:
			stale = true
		case event := <-events:
			// Any name may be a link on the way to a file, but only definitions' writes matter.
			stale = event.Op&^(fsnotify.Write|fsnotify.Chmod) != 0 || isDefinition(filepath.Base(event.Name))
		case <-fast.C:
			stale = deadline.IsZero() && w.differs(!w.notified)
		case <-slow.C:
			stale = deadline.IsZero() && (w.differs(true) || failedToRead(last))
		}
		if stale {
			if deadline.IsZero() {
				deadline = time.Now().Add(maxDelay)
			}
			due.Reset(min(quiet, time.Until(deadline)))
		}
	}
}

// failedToRead reports an error that may pass with no change to any file.
func failedToRead(d *registry.Declarations) bool {
	for _, text := range d.Broken {
		if text == "" {
			return true
		}
	}
	return d.Unreadable
}

// watcher knows how the directory looked just before its last reading.
type watcher struct {
	dir      string
	notifier *fsnotify.Watcher // nil if the system has none to give
	notified bool              // the directory sends events
	stamps   []stamp
}

type stamp struct {
	path   string
	info   fs.FileInfo // nil if there is nothing at path
	silent bool        // a change sends no event
}

func (w *watcher) aim() {
	w.stamps = []stamp{{w.dir, stat(w.dir), true}}
	if w.notifier != nil {
		// The path may lead to another directory by now.
		for _, old := range w.notifier.WatchList() {
			_ = w.notifier.Remove(old) // it fails if the directory is gone
		}
		w.notified = w.notifier.Add(w.dir) == nil
	}
	entries, _ := list(w.dir) // Load reports the error
	for _, entry := range entries {
		s := stamp{path: filepath.Join(w.dir, entry.Name())}
		if entry.Type()&fs.ModeSymlink != 0 {
			// Kubernetes changes what is behind ..data only by replacing that link.
			target, _ := os.Readlink(s.path)
			s.silent = !strings.HasPrefix(target, "..data/")
		}
		s.info = stat(s.path)
		w.stamps = append(w.stamps, s)
	}
}

// differs looks at the silent paths, or at all.
func (w *watcher) differs(all bool) bool {
	for _, s := range w.stamps {
		if (all || s.silent) && !same(s.info, stat(s.path)) {
			return true
		}
	}
	return false
}

func stat(path string) fs.FileInfo {
	info, err := os.Stat(path)
	if err != nil {
		return nil
	}
	return info
}

func same(a, b fs.FileInfo) bool {
	if a == nil || b == nil {
		return a == b
	}
	return os.SameFile(a, b) && a.Size() == b.Size() && a.Mode() == b.Mode() && a.ModTime().Equal(b.ModTime())
}
