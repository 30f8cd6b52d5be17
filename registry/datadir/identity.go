package datadir

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"regkeep/registry"
)

// ErrNone is Find's error for an agent that keeps no files.
var ErrNone = errors.New("the Consul agent has no data directory, as with -dev")

// Find returns the first directory that is the agent's and that open takes: d itself, if it has a
// Path, or else the one that the agent names. The Path of found is empty if there is none.
//
// If d has a Path, an error says what is wrong with that, even where the other was found.
func (d Dir) Find(nodeID, agentPath string, open func(Dir) error) (found Dir, err error) {
	try := func(dir Dir) error {
		if err := dir.BelongsTo(nodeID, agentPath); err != nil {
			return err
		}
		return open(dir)
	}
	if d.Path != "" {
		err = try(d)
		if err == nil {
			return d, nil
		}
	}
	if agentPath == "" {
		return Dir{}, cmp.Or(err, ErrNone)
	}
	d.Path = agentPath
	if namedErr := try(d); namedErr != nil {
		return Dir{}, cmp.Or(err, fmt.Errorf("the Consul agent's data directory cannot be read: %w", namedErr))
	}
	return d, err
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
func (i Identity) Replaces(old Identity) bool {
	gone := func(was, is string) bool { return was == "" || was != is }
	return old.Serf != "" && i.Serf != "" && old.Serf != i.Serf && gone(old.Services, i.Services) && gone(old.Checks, i.Checks)
}

func (i Identity) of(kind registry.Kind) string {
	if kind == registry.KindService {
		return i.Services
	}
	return i.Checks
}

// LacksFolderOf reports whether a folder is missing that one of the entries was read from: it went after that reading.
func (i Identity) LacksFolderOf(entries registry.Set) bool {
	for _, e := range entries {
		if e.File != "" && i.of(e.Kind) == "" {
			return true
		}
	}
	return false
}

// LostFolder reports whether the folder for one kind of entry is gone, or was made anew, since the
// directory's identity was old. No deregistration does that. A folder that was moved or restored
// from a backup is not lost: it, or one of its files, was last written before it was made.
func (d Dir) LostFolder(kind registry.Kind, old, now Identity, entries registry.Set) bool {
	if now.Serf == "" || old.of(kind) == "" || old.of(kind) == now.of(kind) {
		return false
	}
	born := folderBirth(d.folder(kind))
	for _, e := range entries {
		if e.Kind == kind && e.Written.Before(born) {
			return false
		}
	}
	info, err := os.Stat(d.folder(kind))
	return err != nil || !info.ModTime().Before(born)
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

// Ruined reports whether an entry's file is still there but holds no JSON, as after a power cut.
// The agent passes over such a file when it starts, and a deregistration would have deleted it.
func (d Dir) Ruined(key registry.Key) bool {
	for _, name := range fileNames(key) {
		content, _, err := readPath(d.file(key.Kind, name))
		if err == nil && !json.Valid(content) {
			return true
		}
	}
	return false
}
