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
}

func (d Dir) folder(kind registry.Kind) string { return filepath.Join(d.Path, string(kind)+"s") }

// Contents is one reading of the directory.
type Contents struct {
	Entries registry.Set
	Broken  []string // a message for each file that could not be used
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
		if f.Type().IsRegular() && !temporary(f.Name()) {
			names = append(names, f.Name())
		}
	}
	return names, nil
}

func (d Dir) covers(e *registry.Entry) bool {
	orDefault := func(namespace string) string {
		if namespace == "" {
			return "default"
		}
		return strings.ToLower(namespace)
	}
	return orDefault(e.Namespace) == orDefault(d.Namespace)
}

func (d Dir) readFile(kind registry.Kind, name string) (*registry.Entry, error) {
	f, err := os.Open(filepath.Join(d.folder(kind), name))
	if err != nil {
		return nil, err
	}
	return d.readOpen(kind, name, f)
}

// readOpen parses and closes a file, which may have been renamed or deleted
// since it was opened.
func (d Dir) readOpen(kind registry.Kind, name string, f *os.File) (*registry.Entry, error) {
	defer func() { _ = f.Close() }()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	content, err := io.ReadAll(io.LimitReader(f, maxFileSize))
	if err != nil {
		return nil, err
	}
	e, err := registry.ParseEntry(kind, content)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Join(d.folder(kind), name), err)
	}
	e.File, e.Written = name, info.ModTime()
	return e, nil
}

// Heartbeat returns when a TTL check was last updated, or zero if the agent has
// no record. The file's time is used because its content has only whole seconds.
func (d Dir) Heartbeat(check *registry.Entry) time.Time {
	f, err := os.Open(filepath.Join(d.folder(registry.KindCheck), "state", check.File))
	if err != nil {
		return time.Time{}
	}
	defer func() { _ = f.Close() }()
	var state struct{ CheckID string }
	info, err := f.Stat()
	if err != nil || json.NewDecoder(f).Decode(&state) != nil || state.CheckID != check.ID {
		return time.Time{}
	}
	return info.ModTime()
}

// AgentToken returns the agent's own token, if the agent keeps it here, as it does
// for one set through its API with token persistence on.
func (d Dir) AgentToken() secret.Token {
	var stored struct{ Agent string }
	if content, err := os.ReadFile(filepath.Join(d.Path, "acl-tokens.json")); err != nil || json.Unmarshal(content, &stored) != nil {
		return secret.Token{}
	}
	return secret.New(stored.Agent)
}

// ErrForeign is returned by BelongsTo for a directory that is not the agent's.
var ErrForeign = errors.New("not this Consul agent's data directory")

// BelongsTo checks the directory against the agent's node ID and its own idea of
// the path. Replaying another agent's files would register its services here.
func (d Dir) BelongsTo(nodeID, agentPath string) error {
	here, err := os.Stat(d.Path)
	if err != nil {
		return err
	}
	stored, err := os.ReadFile(filepath.Join(d.Path, "node-id"))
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
// names one incarnation of a folder that the agent makes and never removes, and
// is empty while that folder is missing.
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
