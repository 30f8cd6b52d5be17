package agent

import (
	"cmp"
	"context"
	"maps"
	"sync"
	"sync/atomic"

	"regkeep/agent/config"
	"regkeep/registry"
	"regkeep/registry/definitions"
	"regkeep/tokens/wait"
)

// declarations follows the services directories of the settings.
type declarations struct {
	changed func()

	mu   sync.Mutex
	dirs map[string]*servicesDir // by path
	// unread stands for a directory until it has been read.
	unread registry.Declarations
}

type servicesDir struct {
	watcher wait.Job[string]
	last    atomic.Pointer[registry.Declarations]
}

// watch follows the directories of these names, and no others.
func (d *declarations) watch(names []config.Token) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.dirs == nil {
		d.dirs, d.unread.Unreadable = map[string]*servicesDir{}, true
	}
	unwanted := maps.Clone(d.dirs)
	for _, t := range names {
		path := t.ServicesDir
		delete(unwanted, path)
		if path == "" || d.dirs[path] != nil {
			continue
		}
		dir := &servicesDir{}
		d.dirs[path] = dir
		dir.watcher.Keep(path, func(ctx context.Context) {
			definitions.Watch(ctx, path, func(read *registry.Declarations) { dir.last.Store(read); d.changed() })
		})
	}
	for path, dir := range unwanted {
		dir.watcher.Stop()
		delete(d.dirs, path)
	}
}

// in returns the last reading of a directory, or nil for "".
func (d *declarations) in(path string) *registry.Declarations {
	if path == "" {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if dir := d.dirs[path]; dir != nil {
		return cmp.Or(dir.last.Load(), &d.unread)
	}
	return &d.unread
}
