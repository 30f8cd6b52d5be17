// Package datadir reads a Consul agent's data directory, the only place that
// holds whole check definitions and the token of each entry. It never writes.
//
// The agent registers by renaming a temporary file into services/ or checks/,
// and deregisters by deleting the file; a reload does neither. File names are
// hashes that differ by version, so the content says which entry a file holds.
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

// PathOf returns the path of an entry's file.
func (d Dir) PathOf(e *registry.Entry) string { return d.file(e.Kind, e.File) }

func (d Dir) file(kind registry.Kind, name string) string { return filepath.Join(d.folder(kind), name) }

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
			switch e, err := d.readEntry(kind, name, nil); {
			case errors.Is(err, fs.ErrNotExist):
			case err != nil:
				contents.Broken = append(contents.Broken, err.Error())
			case !d.covers(e):
				contents.OtherNamespaces = append(contents.OtherNamespaces, e)
			case contents.Entries[e.Key] != nil:
				contents.Entries[e.Key], _, err = d.chooseFile(contents.Entries[e.Key], e)
				contents.Broken = append(contents.Broken, err.Error())
			default:
				contents.Entries[e.Key] = e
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

// readAll reads and closes a regular file, and returns when it was written. It opens the path if f is nil.
func readAll(f *os.File, path string) (content []byte, written time.Time, err error) {
	if f == nil {
		f, err = os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a plain open of a FIFO would wait for a writer
		if err != nil {
			return nil, time.Time{}, err
		}
	}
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
	content, err = io.ReadAll(io.LimitReader(f, maxFileSize))
	return content, info.ModTime(), err
}

func readPath(path string) ([]byte, time.Time, error) { return readAll(nil, path) }

// readEntry parses a file. If opened is not nil, it reads and closes that instead: the same file, which
// may have been renamed or deleted since.
func (d Dir) readEntry(kind registry.Kind, name string, opened *os.File) (*registry.Entry, error) {
	path := d.file(kind, name)
	content, written, err := readAll(opened, path)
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

func (d Dir) heartbeatFile(check *registry.Entry) string {
	return filepath.Join(d.folder(registry.KindCheck), "state", check.File)
}

// Heartbeat takes the time from the file, whose content has only whole seconds.
func (d Dir) Heartbeat(check *registry.Entry) registry.Heartbeat {
	content, written, err := readPath(d.heartbeatFile(check))
	var state struct{ CheckID, Status string }
	if err != nil || json.Unmarshal(content, &state) != nil || state.CheckID != check.ID {
		return registry.Heartbeat{}
	}
	return registry.Heartbeat{At: written, Status: state.Status}
}

// UnfinishedHeartbeat returns when the agent began a record that it did not finish, as on
// a full disk. It is zero if there is none.
func (d Dir) UnfinishedHeartbeat(check *registry.Entry) time.Time {
	info, err := os.Stat(d.heartbeatFile(check) + ".tmp")
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}
