package orphan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
)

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

// pruneDeadNodes takes the removed nodes out of gossip, where they would stay as failed for three days.
// It returns a note on those that it could not.
func (w *sweep) pruneDeadNodes(ctx context.Context, nodes []*sweptNode) (notes []string) {
	removed := slices.DeleteFunc(slices.Clone(nodes), func(n *sweptNode) bool {
		return !slices.ContainsFunc(n.orphans, func(o *Orphan) bool { return o.Kind == DeadNode && o.Result == Removed })
	})
	if len(removed) == 0 {
		return nil
	}
	// One may have come back since the first reading.
	members, listErr := w.Consul.Members(ctx, w.Cleanup)
	errs := make([]error, len(removed))
	task.ForEach(removed, observe.Parallel, func(i int, n *sweptNode) {
		errs[i] = listErr
		if member, listed := members[strings.ToLower(n.name)]; listed && !member.Alive {
			errs[i] = w.Consul.Prune(ctx, w.Cleanup, member)
		}
	})
	for i, err := range errs {
		if errors.Is(err, consul.ErrDenied) {
			err = errors.New(`the token lacks operator = "write"`)
		}
		if err != nil {
			notes = append(notes, fmt.Sprintf("a removed node stays in gossip, since %v; to take it out, run: consul force-leave -prune -- %s",
				err, registry.ShellWord(removed[i].name)))
		}
	}
	return notes
}
