package tokens

import (
	"context"
	"path/filepath"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"

	"regkeep/tokens/secret"
)

const (
	// debounce lets a write in place finish, and bounds the work in a busy directory.
	debounce = 25 * time.Millisecond
	// slowPoll covers file systems that send no events.
	slowPoll = 3 * time.Second
	// fastPoll stands in while a directory cannot be watched.
	fastPoll = 250 * time.Millisecond
)

// watchFile calls changed once at the start, and then whenever the credential
// in the file, or the reason why it cannot be read, is another.
func watchFile(ctx context.Context, path string, changed func()) {
	var events <-chan fsnotify.Event
	var overflows <-chan error
	watcher, err := fsnotify.NewWatcher()
	if err == nil {
		defer func() { _ = watcher.Close() }()
		events, overflows = watcher.Events, watcher.Errors
	}

	type reading struct {
		token   secret.Token
		failure string
	}
	var last reading
	var target string
	timer, soon := time.NewTimer(0), true
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-overflows:
		case event := <-events:
			// Any name may be a link on the way to the file, but only its own writes matter.
			if event.Op&^(fsnotify.Write|fsnotify.Chmod) == 0 && filepath.Base(event.Name) != filepath.Base(target) {
				continue
			}
		case <-timer.C:
			var watched bool
			target, watched = aim(watcher, path)
			var now reading
			if now.token, err = secret.ReadFile(path); err != nil {
				now.failure = err.Error()
			}
			if now != last {
				last = now
				changed()
			}
			if soon = false; watched {
				timer.Reset(slowPoll)
			} else {
				timer.Reset(fastPoll)
			}
			continue
		}
		if !soon {
			soon = true
			timer.Reset(debounce)
		}
	}
}

// aim watches the directories in which a change can alter what path leads to:
// its own, its target's, and those that hold a linked directory above it.
func aim(watcher *fsnotify.Watcher, path string) (target string, ok bool) {
	path, err := filepath.Abs(path)
	if err != nil || watcher == nil {
		return path, false
	}
	target, ok = path, true
	var dirs []string
	for p := path; p != filepath.Dir(p); p = filepath.Dir(p) {
		dir, err := filepath.EvalSymlinks(filepath.Dir(p))
		if err != nil {
			ok = false
			continue
		}
		resolved, err := filepath.EvalSymlinks(p)
		if p == path && err == nil {
			target = resolved
			dirs = append(dirs, filepath.Dir(resolved))
		}
		if p == path || resolved != filepath.Join(dir, filepath.Base(p)) {
			dirs = append(dirs, dir)
		}
	}
	for _, dir := range watcher.WatchList() {
		if !slices.Contains(dirs, dir) {
			_ = watcher.Remove(dir) // it fails if the directory is gone
		}
	}
	for _, dir := range dirs {
		if watcher.Add(dir) != nil {
			ok = false
		}
	}
	return target, ok
}
