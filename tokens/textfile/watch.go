package textfile

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"
)

// Timing says how soon Watch reacts.
type Timing struct {
	// A reading waits until nothing has changed for Quiet, so that a write in place
	// can finish, but no longer than MaxDelay.
	Quiet, MaxDelay time.Duration
	// Poll is how often the paths that are known to send no events are examined.
	Poll time.Duration
	// SlowPoll is how often all paths are, for file systems that send no events.
	SlowPoll time.Duration
}

// Targets says where Watch looks for changes.
type Targets struct {
	// Dirs are watched for events. Any name in them that appears or goes counts as
	// a change, since it may be a link on the way to a file.
	Dirs []string
	// IsContent reports whether a write to a name in Dirs counts too.
	IsContent func(name string) bool
	// Files send events in Dirs. They are polled while one of Dirs cannot be watched.
	Files []Stamp
	// Polled send no events in Dirs.
	Polled []Stamp
}

// FileTargets returns the targets for one file: its directory, the directory of
// what it links to, and those that hold a linked directory above it.
func FileTargets(path string) Targets {
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	t := Targets{Files: []Stamp{Stat(path)}}
	target := path
	for p := path; p != filepath.Dir(p); p = filepath.Dir(p) {
		dir, err := filepath.EvalSymlinks(filepath.Dir(p))
		if err != nil {
			t.Dirs = append(t.Dirs, filepath.Dir(p)) // it cannot be watched, so the file is polled
			continue
		}
		resolved, err := filepath.EvalSymlinks(p)
		if p == path && err == nil {
			target = resolved
			t.Dirs = append(t.Dirs, filepath.Dir(resolved))
		}
		if p == path || resolved != filepath.Join(dir, filepath.Base(p)) {
			t.Dirs = append(t.Dirs, dir)
		}
	}
	t.IsContent = func(name string) bool { return name == filepath.Base(target) }
	return t
}

// Watch calls read at the start and after each change, until ctx ends. It calls
// targets just before each reading. If read returns true, it is called at the next
// slow poll even if nothing has changed.
func Watch(ctx context.Context, timing Timing, targets func() Targets, read func() (again bool)) {
	var w watcher
	if notifier, err := fsnotify.NewWatcher(); err == nil {
		defer func() { _ = notifier.Close() }()
		w = watcher{notifier: notifier, events: notifier.Events, overflows: notifier.Errors}
	}
	w.run(ctx, timing, targets, read)
}

// watcher is the state of one Watch. The zero value only polls.
type watcher struct {
	notifier  *fsnotify.Watcher
	events    <-chan fsnotify.Event
	overflows <-chan error
	dirs      []Stamp // the directories that were last given to the notifier
}

func (w *watcher) run(ctx context.Context, timing Timing, targets func() Targets, read func() (again bool)) {
	poll, slowPoll, reading := time.NewTicker(timing.Poll), time.NewTicker(timing.SlowPoll), time.NewTimer(0)
	defer poll.Stop()
	defer slowPoll.Stop()
	defer reading.Stop()

	var (
		current   Targets
		readAgain bool
		deadline  = time.Now() // of the next reading; zero while none is planned
	)
	for {
		changed := false
		select {
		case <-ctx.Done():
			return
		case <-reading.C:
			// The watches come first, so that a change during the reading brings another.
			current = targets()
			if !w.updateWatches(current.Dirs) {
				current.Polled, current.Files = slices.Concat(current.Polled, current.Files), nil
			}
			readAgain, deadline = read(), time.Time{}
			if len(current.Polled) > 0 {
				poll.Reset(timing.Poll)
			} else {
				poll.Stop()
			}
		case <-w.overflows:
			changed = true
		case event := <-w.events:
			onlyWritten := event.Op&^(fsnotify.Write|fsnotify.Chmod) == 0
			changed = !onlyWritten || current.IsContent(filepath.Base(event.Name))
		case <-poll.C:
			changed = deadline.IsZero() && anyOutdated(current.Polled)
		case <-slowPoll.C:
			changed = deadline.IsZero() && (readAgain || anyOutdated(current.Polled) || anyOutdated(current.Files))
		}
		if changed {
			if deadline.IsZero() {
				deadline = time.Now().Add(timing.MaxDelay)
			}
			reading.Reset(min(timing.Quiet, time.Until(deadline)))
		}
	}
}

func anyOutdated(stamps []Stamp) bool { return slices.ContainsFunc(stamps, Stamp.Outdated) }

// updateWatches watches these directories and no others, and reports whether it
// could watch them all.
func (w *watcher) updateWatches(dirs []string) bool {
	if w.notifier == nil {
		return false
	}
	for _, old := range w.dirs {
		// A path may lead to another directory by now.
		if !slices.Contains(dirs, old.path) || !os.SameFile(old.info, Stat(old.path).info) {
			_ = w.notifier.Remove(old.path) // it fails if the directory is gone
		}
	}
	w.dirs = nil
	all := true
	for _, dir := range dirs {
		w.dirs = append(w.dirs, Stat(dir))
		if w.notifier.Add(dir) != nil {
			all = false
		}
	}
	return all
}
