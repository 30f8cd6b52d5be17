package definitions

import (
	"context"
	"maps"
	"path/filepath"
	"reflect"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/tokens/textfile"
)

// poll is how often the directory and its files are examined.
const poll = 750 * time.Millisecond

// Watch calls changed with the result of Load, once at the start and then
// whenever it is another. Unlike Load, it can tell that a file has lost its end.
// It returns when ctx ends. A result must not be modified.
func Watch(ctx context.Context, dir string, changed func(*registry.Declarations)) {
	var last *registry.Declarations
	earlier := outlines{}
	textfile.Watch(ctx, textfile.Timing{Poll: poll, Quiet: 150 * time.Millisecond, Again: 15 * time.Second},
		func() []textfile.Stamp { return stamps(dir) },
		func() (again bool) {
			if next := loadAfter(dir, earlier); !reflect.DeepEqual(next, last) {
				last = next
				changed(next)
			}
			// A failure to read may pass with no change to any file.
			return last.Unreadable || slices.Contains(slices.Collect(maps.Values(last.Broken)), "")
		})
}

// stamps examines the directory, and then its definition files.
func stamps(dir string) []textfile.Stamp {
	all := []textfile.Stamp{textfile.Stat(dir)}
	entries, _ := list(dir) // Load reports the error
	for _, entry := range entries {
		all = append(all, textfile.Stat(filepath.Join(dir, entry.Name())))
	}
	return all
}
