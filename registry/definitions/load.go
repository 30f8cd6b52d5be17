// Package definitions reads a directory of Consul's service and check
// definition files, and turns each definition into the request that registers
// the same thing through the agent's HTTP API.
//
// A file is parsed, as HCL or JSON, into one tree that remembers lines; the tree
// is decoded into structs that marshal as the API expects; and what Consul's
// config loader would add is added. A file with any fault is left out as a
// whole, so that half a file never takes effect.
//
// Files may hold tokens and check headers. A message therefore quotes keys and
// IDs, but no other value, and never a parser's own message.
package definitions

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"regkeep/registry"
	"regkeep/tokens/textfile"
	"regkeep/tokens/wait"
)

const (
	maxFileSize  = 1 << 20
	maxTotalSize = 32 << 20
	maxFiles     = 5000
	maxDepth     = 32
	// A value takes far more memory than its text, and a block more still.
	maxValues = 100_000 // in one file
	maxBlocks = 25_000  // in one file
	// maxEntries is for the services and checks of all files.
	maxEntries = 50_000
	maxID      = 4 << 10
	// maxFaults bounds the problems reported for one file.
	maxFaults = 10
)

// Load reads the definition files in dir. Whatever is wrong is in the result.
func Load(dir string) *registry.Declarations { return loadAfter(dir, outlines{}) }

// poll is how often the directory and its files are examined.
const poll = wait.Beat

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

// loadAfter is Load for one of a series of readings. It brings the outlines up to date.
func loadAfter(dir string, earlier outlines) *registry.Declarations {
	files, err := readAll(dir)
	if err != nil {
		return &registry.Declarations{Unreadable: true, Problems: []string{
			fmt.Sprintf("cannot read the services directory %s: %v; declared services stay as they were", dir, reason(err)),
		}}
	}
	earlier.markCutOff(files)
	markDuplicates(files)
	result := &registry.Declarations{Empty: len(files) == 0, Broken: map[string]string{}}
	for _, f := range files {
		if len(f.faults) == 0 {
			result.Items = append(result.Items, f.items...)
			continue
		}
		result.Broken[f.name] = f.text
		for _, fault := range f.faults {
			result.Problems = append(result.Problems, fault.in(filepath.Join(dir, f.name)))
		}
	}
	slices.SortFunc(result.Items, func(a, b registry.Declaration) int { return a.Compare(b.Key) })
	return result
}

func readAll(dir string) ([]*file, error) {
	entries, err := list(dir)
	if err != nil {
		return nil, err
	}
	var files []*file
	total := 0
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		info, err := os.Stat(path)
		if err == nil && info.IsDir() {
			continue
		}
		text, err := textfile.Read(path, maxFileSize)
		f := &file{name: entry.Name(), text: string(text), info: info}
		if err != nil {
			f.fail(0, "cannot be read: %s", strings.TrimPrefix(reason(err).Error(), path+" is "))
		}
		total += len(text)
		if total > maxTotalSize {
			return nil, fmt.Errorf("its files hold more than the limit of %d MiB", maxTotalSize>>20)
		}
		files = append(files, f)
	}
	declared := 0
	for _, f := range files {
		if len(f.faults) == 0 {
			f.parse()
		}
		declared += len(f.ids)
		if declared > maxEntries {
			return nil, fmt.Errorf("its files declare more than the limit of %d services and checks", maxEntries)
		}
	}
	return files, nil
}

// list returns the entries that are named like definition files, by name.
func list(dir string) ([]fs.DirEntry, error) {
	// Stat comes first because opening a pipe would block.
	if info, err := os.Stat(dir); err == nil && !info.IsDir() {
		return nil, errors.New("it is not a directory")
	}
	d, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer d.Close()
	var entries []fs.DirEntry
	for {
		batch, err := d.ReadDir(1024)
		entries = append(entries, slices.DeleteFunc(batch, func(e fs.DirEntry) bool { return !isDefinition(e.Name()) })...)
		switch {
		case len(entries) > maxFiles:
			return nil, fmt.Errorf("it has more than the limit of %d definition files", maxFiles)
		case errors.Is(err, io.EOF):
			slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
			return entries, nil
		case err != nil:
			return nil, err
		}
	}
}

// isDefinition leaves out hidden names, which Consul would read: the lock and
// temporary files of Emacs, Ansible and macOS keep the real file's extension.
func isDefinition(name string) bool {
	ext := strings.ToLower(filepath.Ext(name))
	return (ext == ".hcl" || ext == ".json") && !strings.HasPrefix(name, ".")
}

// reason strips the path from an error whose message is about to name it.
func reason(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

// markDuplicates adds a fault to every file that shares an ID, since nothing says which
// of the definitions is meant.
func markDuplicates(files []*file) {
	type holder struct {
		file *file
		declaredID
	}
	first := map[registry.Key]holder{}
	for _, f := range files {
		for _, c := range f.ids {
			other, taken := first[c.key.Folded()]
			if !taken {
				first[c.key.Folded()] = holder{f, c}
				continue
			}
			f.failDuplicate(c, other.file.name, other.declaredID)
			if other.file != f {
				other.file.failDuplicate(other.declaredID, f.name, c)
			}
		}
	}
}
