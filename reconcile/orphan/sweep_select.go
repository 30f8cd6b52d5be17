package orphan

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/scope"
	"regkeep/registry"
)

// Selection narrows a sweep. An empty list narrows nothing.
type Selection struct {
	AllNodes, DeadNodes bool
	// Nodes are names or globs. With Force the one of them is a name.
	Nodes         []string
	Services, IDs scope.Globs
	Kinds         []Kind
	// Force takes the one entry that Nodes and IDs name, to the letter, as gone.
	Force bool
}

// admits reports whether the selection covers a piece of evidence.
func (sel Selection) admits(seen *node.Observation, e Evidence) bool {
	var names, ids []string
	for _, view := range seen.Views() {
		names = append(names, node.ServiceName(view, e.key))
		if check := view.Check(e.key.ID); e.key.Kind == registry.KindCheck && check != nil {
			ids = append(ids, check.ServiceID)
		}
	}
	return (len(sel.Kinds) == 0 || slices.Contains(sel.Kinds, e.kind)) &&
		(len(sel.Services) == 0 || sel.Services.Match(names...)) &&
		(len(sel.IDs) == 0 || sel.IDs.Match(append(ids, e.key.ID)...))
}

// namedNodes puts the catalog's nodes in place of each glob. It refuses one that matches nothing.
func (w *sweep) namedNodes(ctx context.Context) (names []string, err error) {
	isGlob := func(name string) bool { return strings.Contains(name, "*") && !w.Select.Force }
	if !slices.ContainsFunc(w.Select.Nodes, isGlob) {
		return w.Select.Nodes, nil
	}
	all, err := w.Consul.Nodes(ctx, w.Cleanup)
	if err != nil {
		return nil, err
	}
	for _, pattern := range w.Select.Nodes {
		matches := []string{pattern}
		if isGlob(pattern) {
			matches = slices.DeleteFunc(slices.Clone(all), func(name string) bool { return !(scope.Globs{pattern}).Match(name) })
		}
		if len(matches) == 0 {
			return nil, fmt.Errorf("no node that the token may read matches %.80q; check -node", pattern)
		}
		names = append(names, matches...)
	}
	return names, nil
}
