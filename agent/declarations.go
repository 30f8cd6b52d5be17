package agent

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"

	"regkeep/agent/config"
	"regkeep/registry"
	"regkeep/registry/definitions"
)

// declarations follows the services directories of the settings, by path. It belongs to the loop.
type declarations map[string]*servicesDir

type servicesDir struct {
	stop func()
	last atomic.Pointer[registry.Declarations]
}

// watch follows the directories of these names, and no others.
func (d declarations) watch(names []config.Token, changed func()) {
	for path, dir := range d {
		if !slices.ContainsFunc(names, func(t config.Token) bool { return t.ServicesDir == path }) {
			dir.stop()
			delete(d, path)
		}
	}
	for _, t := range names {
		if t.ServicesDir == "" || d[t.ServicesDir] != nil {
			continue
		}
		dir := &servicesDir{}
		dir.last.Store(&registry.Declarations{Unreadable: true}) // until it has been read
		dir.stop = inBackground(context.Background(), func(ctx context.Context) {
			definitions.Watch(ctx, t.ServicesDir, func(read *registry.Declarations) { dir.last.Store(read); changed() })
		})
		d[t.ServicesDir] = dir
	}
}

// in returns the last reading of a directory, or nil for "".
func (d declarations) in(path string) *registry.Declarations {
	return cmp.Or(d[path], &servicesDir{}).last.Load()
}
