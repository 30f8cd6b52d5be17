package orphan

import (
	"context"
	"slices"
	"strings"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/wait"
)

// sweptNode is one node in a sweep. It is the deleter's source.
type sweptNode struct {
	*sweep
	name    string
	local   bool
	tracker tracker
	since   time.Time         // when evidence was first seen; zero if there was none
	last    *node.Observation // kept for the local node only
	orphans []*Orphan
	// sight is from the last reading of the catalog whose evidence called for it.
	sight sight
}

func (n *sweptNode) failed(err error) {
	n.report(Unchecked{Reason: err.Error(), Count: 1, Examples: []string{n.name}, Failure: true})
}

// read takes a whole reading.
func (n *sweptNode) read(ctx context.Context, freshness consul.Freshness) (*node.Observation, []Evidence, Gaps, error) {
	catalog, err := n.Consul.Catalog(ctx, n.Cleanup, n.name, freshness)
	if err != nil {
		return nil, nil, nil, err
	}
	seen := &node.Observation{Now: time.Now(), Node: n.name, Catalog: catalog}
	if n.local {
		if err := n.reader.Read(ctx, n.Cleanup, n.self, seen); err != nil {
			return nil, nil, nil, err
		}
		n.last = seen
	}
	allocations := seen.Allocations()
	failedNode := n.Select.DeadNodes && catalog.Serf() == registry.Critical
	if n.Nomad != nil && !n.Select.Force && catalog.Node != nil && (len(allocations) > 0 || failedNode) {
		seen.Nomad = n.Nomad.Ask(ctx, n.name, catalog.Node.Datacenter, allocations)
		if failedNode && seen.Nomad.NodeErr == nil {
			seen.Nomad.Now = n.Nomad.Now(ctx)
		}
	}
	evidence, unchecked := n.find(seen)
	if anyNeedsWholeList(seen, n.Rules, evidence) {
		n.sight = askSight(ctx, n.Consul, n.Cleanup, n.self, seen, n.Rules, evidence)
	}
	evidence, withheld := withhold(seen, n.Rules, evidence, n.sight)
	unchecked.Add(withheld...)
	return seen, evidence, unchecked, nil
}

func (n *sweptNode) find(seen *node.Observation) (evidence []Evidence, unchecked Gaps) {
	sel := n.Select
	if sel.Force {
		return findForced(seen, n.Rules, sel.IDs[0])
	}
	unselected := func(e Evidence) bool { return !sel.admits(seen, e) }
	if sel.DeadNodes {
		evidence, unchecked = findDeadNode(seen, n.Rules, n.members[strings.ToLower(n.name)], len(sel.Nodes) > 0)
		evidence = slices.DeleteFunc(evidence, unselected)
		// -dead-nodes alone looks at other nodes only as wholes.
		if len(evidence) > 0 || !n.local && !sel.AllNodes && len(sel.Nodes) == 0 {
			return evidence, unchecked
		}
	}
	evidence, more := Find(seen, n.Rules, nil)
	unchecked.Add(more...)
	return slices.DeleteFunc(evidence, unselected), unchecked
}

// again reads only the agent for the local node, since that is what an owner
// would write to, and everything for any other.
func (n *sweptNode) again(ctx context.Context) (*node.Observation, []Evidence, error) {
	if !n.local {
		seen, evidence, _, err := n.read(ctx, consul.Consistent)
		return seen, evidence, err
	}
	seen := *n.last
	if err := n.reader.Read(ctx, n.Cleanup, n.self, &seen); err != nil {
		return nil, nil, err
	}
	n.last = &seen
	evidence, _ := n.find(&seen)
	evidence, _ = withhold(&seen, n.Rules, evidence, n.sight)
	return &seen, evidence, nil
}

func (n *sweptNode) readCatalog(ctx context.Context) (*registry.Catalog, error) {
	return n.Consul.Catalog(ctx, n.Cleanup, n.name, consul.Consistent)
}

// confirm waits out the grace and plans from a last, consistent reading.
func (n *sweptNode) confirm(ctx context.Context) {
	if err := n.waitOutGrace(ctx); err != nil {
		n.failed(err)
		return
	}
	seen, evidence, unchecked, err := n.read(ctx, consul.Consistent)
	if err != nil {
		n.failed(err)
		return
	}
	n.tracker.note(seen, evidence)
	n.report(unchecked...)
	for _, o := range toOrphans(seen, evidence, &n.tracker, n.Rules) {
		if o.Result == Waiting {
			n.report(Unchecked{Reason: "the evidence did not hold through the whole grace; run again", Count: 1, Examples: []string{n.name + "/" + o.key.ID}})
		} else {
			n.orphans = append(n.orphans, o)
		}
	}
}

func (n *sweptNode) waitOutGrace(ctx context.Context) error {
	end := n.since.Add(n.Rules.Grace)
	switch {
	case n.Select.Force:
		return nil
	case !n.local:
		wait.Sleep(ctx, time.Until(end))
		return ctx.Err()
	}
	for readings := 1; ; readings++ {
		gap := max(readingGap, time.Until(end))
		if gap >= readEvery+readingGap { // else the gap after it would overshoot the end
			gap = readEvery
		}
		if !wait.Sleep(ctx, gap) || readings >= minReadings-1 && !time.Now().Before(end) {
			return ctx.Err()
		}
		seen, evidence, err := n.again(ctx)
		if err != nil {
			return err
		}
		n.tracker.note(seen, evidence)
	}
}
