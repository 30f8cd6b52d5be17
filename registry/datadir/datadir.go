// Package datadir reads a Consul agent's data directory, the only place that
// holds whole check definitions and the token of each entry. It never writes.
//
// The agent registers by renaming a temporary file into services/ or checks/,
// and deregisters by deleting the file; a reload does neither. File names are
// hashes that differ by version, so only the content is trusted.
//
// Read takes one listing, on any system. A Mirror follows the directory through
// inotify, on Linux, and can tell the race guard every write in order.
package datadir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// maxFileSize is above the largest request that an agent accepts.
const maxFileSize = 4 << 20

var kinds = [...]registry.Kind{registry.KindService, registry.KindCheck}

// Dir is a data directory.
type Dir struct {
	Path string
	// Namespace limits a Consul Enterprise agent's entries to one namespace.
	Namespace string
	// NoRealTime keeps a Mirror from asking for real-time priority.
	NoRealTime bool
}

func (d Dir) folder(kind registry.Kind) string { return filepath.Join(d.Path, string(kind)+"s") }

// Contents is one reading of the directory.
type Contents struct {
	Entries registry.Set
	Broken  []string // a message for each file that could not be used
	// OtherNamespaces has the entries outside the Dir's namespace.
	OtherNamespaces []*registry.Entry
}

// Read lists the directory once. A folder that the agent has not made yet is empty.
func (d Dir) Read() (Contents, error) {
	if _, err := os.Stat(d.Path); err != nil {
		return Contents{}, err
	}
	contents := Contents{Entries: registry.Set{}}
	for _, kind := range kinds {
		names, err := d.list(kind)
		if err != nil {
			return Contents{}, err
		}
		for _, name := range names {
			switch e, err := d.readFile(kind, name); {
			case errors.Is(err, fs.ErrNotExist):
			case err != nil:
				contents.Broken = append(contents.Broken, err.Error())
			case d.covers(e):
				contents.Entries[e.Key] = e
			default:
				contents.OtherNamespaces = append(contents.OtherNamespaces, e)
			}
		}
	}
	return contents, nil
}

func temporary(name string) bool { return strings.HasSuffix(name, "tmp") }

func (d Dir) list(kind registry.Kind) ([]string, error) {
	files, err := os.ReadDir(d.folder(kind))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w; run regkeep as the Consul agent's user", err)
	}
	var names []string
	for _, f := range files {
		if !f.IsDir() && !temporary(f.Name()) {
			names = append(names, f.Name())
		}
	}
	return names, nil
}

func (d Dir) covers(e *registry.Entry) bool { return registry.SameNamespace(e.Namespace, d.Namespace) }

// open does not wait for a writer, as a plain open of a FIFO would.
func open(path string) (*os.File, error) { return os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) }

// readAll reads and closes a regular file, and returns when it was written.
func readAll(f *os.File, path string) ([]byte, time.Time, error) {
	defer func() { _ = f.Close() }()
	info, err := f.Stat()
	switch {
	case err != nil:
		return nil, time.Time{}, err
	case !info.Mode().IsRegular():
		return nil, time.Time{}, fmt.Errorf("%s: not a regular file", path)
	case info.Size() > maxFileSize:
		return nil, time.Time{}, fmt.Errorf("%s: larger than the limit of %d MiB", path, maxFileSize>>20)
	}
	content, err := io.ReadAll(io.LimitReader(f, maxFileSize))
	return content, info.ModTime(), err
}

func readPath(path string) ([]byte, time.Time, error) {
	f, err := open(path)
	if err != nil {
		return nil, time.Time{}, err
	}
	return readAll(f, path)
}

func (d Dir) readFile(kind registry.Kind, name string) (*registry.Entry, error) {
	f, err := open(filepath.Join(d.folder(kind), name))
	if err != nil {
		return nil, err
	}
	return d.readOpen(kind, name, f)
}

// readOpen parses and closes a file, which may have been renamed or deleted
// since it was opened.
func (d Dir) readOpen(kind registry.Kind, name string, f *os.File) (*registry.Entry, error) {
	path := filepath.Join(d.folder(kind), name)
	content, written, err := readAll(f, path)
	if err != nil {
		return nil, err
	}
	e, err := registry.ParseEntry(kind, content)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	e.File, e.Written = name, written
	return e, nil
}

// AgentToken returns the agent's own token, if the agent keeps it here, as it does
// for one set through its API with token persistence on.
func (d Dir) AgentToken() secret.Token {
	var stored struct{ Agent string }
	if content, _, err := readPath(filepath.Join(d.Path, "acl-tokens.json")); err != nil || json.Unmarshal(content, &stored) != nil {
		return secret.Token{}
	}
	return secret.New(stored.Agent)
}
