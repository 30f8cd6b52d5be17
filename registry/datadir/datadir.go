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

// Heartbeat returns when a TTL check was last updated, or zero if the agent has
// no record. The file's time is used because its content has only whole seconds.
func (d Dir) Heartbeat(check *registry.Entry) time.Time {
	content, written, err := readPath(filepath.Join(d.folder(registry.KindCheck), "state", check.File))
	var state struct{ CheckID string }
	if err != nil || json.Unmarshal(content, &state) != nil || state.CheckID != check.ID {
		return time.Time{}
	}
	return written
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

// ErrForeign is returned by BelongsTo for a directory that is not the agent's.
var ErrForeign = errors.New("not this Consul agent's data directory")

// BelongsTo checks the directory against the agent's node ID and the path that the
// agent reports. Replaying another agent's files would register its services here.
func (d Dir) BelongsTo(nodeID, agentPath string) error {
	here, err := os.Stat(d.Path)
	if err != nil {
		return err
	}
	stored, _, err := readPath(filepath.Join(d.Path, "node-id"))
	if err == nil && strings.EqualFold(strings.TrimSpace(string(stored)), nodeID) {
		return nil
	}
	// An agent with node_id in its configuration keeps no such file.
	there, thereErr := os.Stat(agentPath)
	visible := thereErr == nil && filepath.IsAbs(agentPath)
	switch {
	case visible && os.SameFile(here, there):
		return nil
	case !visible && errors.Is(err, fs.ErrNotExist) && folderID(filepath.Join(d.Path, "serf")) != "":
		return nil // perhaps the same through another mount; entries are still checked against the agent's lists
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w; run regkeep as the Consul agent's user", err)
	}
	return fmt.Errorf("%s is %w, which is %q", d.Path, ErrForeign, agentPath)
}

// Identity tells a directory from one made anew at the same path. Each field
// identifies a folder that the agent makes and never removes. It changes if that
// folder is made anew, and is empty while it is missing.
type Identity struct {
	Serf     string `json:"serf"`
	Services string `json:"services"`
	Checks   string `json:"checks"`
}

// Identity reads the directory's identity.
func (d Dir) Identity() Identity {
	return Identity{
		Serf:     folderID(filepath.Join(d.Path, "serf")),
		Services: folderID(d.folder(registry.KindService)),
		Checks:   folderID(d.folder(registry.KindCheck)),
	}
}

// Replaces reports whether nothing is left of the directory that old described.
// Removing only serf/, or only services/, is something operators do on purpose.
func (i Identity) Replaces(old Identity) bool {
	gone := func(was, is string) bool { return was == "" || was != is }
	return old.Serf != "" && i.Serf != "" && old.Serf != i.Serf && gone(old.Services, i.Services) && gone(old.Checks, i.Checks)
}

// Copied reports whether some entries are older than the directory itself: it
// was moved or restored from a backup, not lost.
func (d Dir) Copied(entries registry.Set) bool {
	born := folderBirth(filepath.Join(d.Path, "serf"))
	for _, e := range entries {
		if e.Written.Before(born) {
			return true
		}
	}
	return false
}
