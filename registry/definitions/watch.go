package definitions

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"time"

	"regkeep/registry"
	"regkeep/tokens/textfile"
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
// whenever it is another. Unlike Load, it can tell that a file has lost its end.
// It returns when ctx ends. A result must not be modified.
func Watch(ctx context.Context, dir string, changed func(*registry.Declarations)) {
	var last *registry.Declarations
	earlier := outlines{}
	textfile.Watch(ctx, textfile.Timing{Quiet: quiet, MaxDelay: maxDelay, Poll: poll, SlowPoll: slowPoll},
		func() textfile.Targets { return targets(dir) },
		func() (again bool) {
			if next := loadAfter(dir, earlier); !reflect.DeepEqual(next, last) {
				last = next
				changed(next)
			}
			return failedToRead(last)
		})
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

// targets lists the directory and its definition files.
func targets(dir string) textfile.Targets {
	t := textfile.Targets{Dirs: []string{dir}, IsContent: isDefinition, Polled: []textfile.Stamp{textfile.Stat(dir)}}
	entries, _ := list(dir) // Load reports the error
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if entry.Type()&fs.ModeSymlink != 0 && !isKubernetesLink(path) {
			t.Polled = append(t.Polled, textfile.Stat(path))
		} else {
			t.Files = append(t.Files, textfile.Stat(path))
		}
	}
	return t
}

// isKubernetesLink reports whether a link leads through ..data. Kubernetes changes
// such a file only by replacing ..data, which sends an event.
func isKubernetesLink(path string) bool {
	target, _ := os.Readlink(path)
	return strings.HasPrefix(target, "..data/")
}
