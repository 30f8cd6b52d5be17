package orphan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
)

func planned(orphans []*Orphan) []*Orphan {
	return slices.DeleteFunc(slices.Clone(orphans), func(o *Orphan) bool { return o.Result != Planned })
}

func (w *sweep) record(nodes []*sweptNode) (path string, err error) {
	var all []intent.Deleted
	for _, n := range nodes {
		var local *node.Local
		if n.local {
			local = n.last.Local
		}
		for _, o := range planned(n.orphans) {
			all = append(all, record(o, local, w.self.MarksSidecars()))
		}
	}
	if len(all) == 0 || w.Record == nil {
		return "", nil
	}
	return w.Record(all)
}

func (w *sweep) remove(ctx context.Context, nodes []*sweptNode) (notes []string) {
	total := 0
	for _, n := range nodes {
		total += len(planned(n.orphans))
	}
	// The servers commit waiting deletes together, so more at once is faster. The
	// daemon keeps to fewer, since it shares the agent's connections with its gateway.
	registration := plan.Writer{Role: registry.RegistrationRole, Token: w.Registration}
	writerFor := func(*node.Observation, registry.Key) plan.Writer { return registration }
	d := newDeleter(w.Consul, writerFor, w.Cleanup, 2*observe.Parallel)
	d.attempted = Counter(w.Progress, "removing", total)
	task.ForEach(nodes, observe.Parallel, func(_ int, n *sweptNode) { d.remove(ctx, n, planned(n.orphans)) })
	notes = w.pruneDeadNodes(ctx, nodes)
	for _, n := range nodes {
		if n.local && ctx.Err() == nil {
			if err := w.clearTombstones(ctx, n); err != nil {
				notes = append(notes, `this Consul version may go on logging "blocked by ACLs" for the removed IDs until its agent restarts: `+err.Error())
			}
		}
	}
	return notes
}

func (w *sweep) clearTombstones(ctx context.Context, n *sweptNode) error {
	var tombstones []Tombstone
	for _, o := range n.orphans {
		maintenance := o.key.Kind == registry.KindCheck && isMaintenance(o.key.ID) // see clearTombstone
		if o.Result == Removed && !maintenance {
			tombstones = append(tombstones, Tombstone{o.key, o.checkIDs})
		}
	}
	if len(tombstones) == 0 || !w.self.KeepsTombstones() || w.Cleanup.IsZero() || w.ClearTombstones == nil {
		return nil
	}
	return w.ClearTombstones(ctx, tombstones)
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
