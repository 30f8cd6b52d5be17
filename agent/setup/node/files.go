package node

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"path"
	"slices"

	"regkeep/agent/setup"
)

// The kinds of change.
const (
	kindSettings    = "settings"
	kindCredential  = "credential"
	kindKey         = "gateway-key"
	kindGroup       = "group"
	kindDirectory   = "directory"
	kindUnit        = "unit"
	kindUnitFile    = "unit-file"
	kindTmpfiles    = "tmpfiles"
	kindNomad       = "nomad-config"
	kindStaticToken = "static-token"
	kindTokensFile  = "tokens-file"
	kindHandOver    = "hand-over"
	kindRecord      = "record"
)

// want is a file that the settings call for.
type want struct {
	path, kind string
	file
	affects []string
	// untouched is a text that may be replaced although setup did not write it.
	untouched []byte
}

func sameText(a, b *file) bool {
	if a == nil || b == nil {
		return a == b
	}
	return bytes.Equal(a.Text, b.Text)
}

// read returns a file as it will be after the steps so far, or nil.
func (p *planner) read(name string) (*file, error) {
	if planned, ok := p.planned[name]; ok {
		return planned, nil
	}
	return p.tree.read(name)
}

// list returns the paths of a directory's files as they will be after the steps so far, in order.
func (p *planner) list(dir string) (paths []string, err error) {
	found, err := p.tree.readDir(dir)
	if found != nil {
		for _, name := range found.names {
			paths = append(paths, path.Join(dir, name))
		}
	}
	for name, planned := range p.planned {
		switch {
		case planned == nil:
			paths = without(paths, name)
		case path.Dir(name) == path.Clean(dir):
			paths = with(paths, name)
		}
	}
	slices.Sort(paths)
	return paths, err
}

// put plans a file, and reports whether it will be as wanted.
func (p *planner) put(w want) (bool, error) {
	p.wanted[w.path] = true
	have, err := p.read(w.path)
	if err != nil {
		return false, err
	}
	entry, known := p.record.Files[w.path]
	isOurs, isSecret := entry.wrote(have), w.Mode == 0o600
	switch {
	case have == nil:
		if err := p.makeDir(path.Dir(w.path), rootsOwn(0o755)); err != nil {
			return false, err
		}
		p.add(setup.Create, w.kind, w.path, "", p.replace(w, have)...)
	case sameText(have, &w.file) && (have.access == w.access || !isOurs && !isSecret):
		if !known && w.kind == kindUnitFile { // it was printed by hand, and the way back needs it gone
			p.record.Files[w.path] = made{Kind: w.kind, Digests: []string{digest(w.Text)}, Affects: w.affects}
		}
	case isOurs || p.Force || w.untouched != nil && bytes.Equal(have.Text, w.untouched):
		p.add(setup.Update, w.kind, w.path, difference(have, w), p.replace(w, have)...)
	default:
		p.leave(w.kind, w.path, difference(have, w)+", and setup did not write it; -force replaces it")
		return false, nil
	}
	return true, nil
}

func difference(have *file, w want) string {
	if sameText(have, &w.file) {
		return "its owner or mode differs"
	}
	return "its content differs"
}

// replace returns the operations that write a file over have, which may be nil.
func (p *planner) replace(w want, have *file) []operation {
	note := func(r *record) {
		entry, known := r.Files[w.path]
		next := made{Kind: w.kind, Digests: []string{digest(w.Text)}, Earlier: entry.Earlier, Affects: w.affects}
		switch {
		case entry.wrote(have):
			next.Digests = append(next.Digests, digest(have.Text))
		case !known || w.kind == kindStaticToken:
			next.Earlier = have
		}
		r.Files[w.path] = next
	}
	return []operation{p.remember(note, w.affects...), p.swap(w.path, have, &w.file)}
}

// swap returns the operation that turns have into next. Either may be nil, for no file.
func (p *planner) swap(name string, have, next *file) operation {
	p.planned[name] = next
	return func(context.Context) error {
		switch now, err := p.tree.read(name); {
		case err != nil:
			return err
		case !sameText(now, have):
			return errors.New("it has changed since setup read it; run this again")
		case next == nil:
			return p.tree.remove(name)
		}
		return p.tree.write(name, *next)
	}
}

// undo plans to put back what a file of the record held before setup, and reports whether it will be so.
func (p *planner) undo(name string) (bool, error) {
	entry := p.record.Files[name]
	have, err := p.read(name)
	if err != nil {
		return false, err
	}
	action, detail := setup.Delete, ""
	if entry.Earlier != nil {
		action, detail = setup.Update, "it gets back what it held before setup"
	}
	switch {
	case sameText(have, entry.Earlier):
	case have == nil || entry.wrote(have) || p.Force:
		forget := p.remember(func(r *record) { delete(r.Files, name) })
		p.add(action, entry.Kind, name, detail, p.expect(entry.Affects...), p.swap(name, have, entry.Earlier), forget)
	default:
		p.leave(entry.Kind, name, "it has changed since setup wrote it; -force takes it away")
		return false, nil
	}
	return true, nil
}

// undoAll is undo for the files of the record that chosen picks. It reports whether none is left.
func (p *planner) undoAll(chosen func(name string, entry made) bool) (bool, error) {
	all := true
	for _, name := range slices.Sorted(maps.Keys(p.record.Files)) {
		if !chosen(name, p.record.Files[name]) {
			continue
		}
		undone, err := p.undo(name)
		if err != nil {
			return false, err
		}
		all = all && undone
	}
	return all, nil
}

// makeDir plans a directory that is missing, with those above it.
func (p *planner) makeDir(name string, a access) error {
	have, err := p.tree.readDir(name)
	// A run that is killed as it makes a directory leaves it to root alone.
	unfinished := have != nil && have.access != a && have.access == rootsOwn(0o700) &&
		slices.Contains(p.record.Dirs, name)
	if err != nil || have != nil && !unfinished || p.wanted[name] {
		return err
	}
	p.wanted[name] = true
	if err := p.makeDir(path.Dir(name), rootsOwn(0o755)); err != nil {
		return err
	}
	p.record.Dirs = with(p.record.Dirs, name)
	p.add(setup.Create, kindDirectory, name, "", p.expect(), p.setDir(name, a))
	return nil
}

func (p *planner) setDir(name string, a access) operation {
	return func(context.Context) error { return p.tree.setDir(name, a) }
}
