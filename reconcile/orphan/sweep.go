package orphan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

// Sweep is one run of cleanup. It keeps no state.
type Sweep struct {
	Consul                *consul.Client
	Nomad                 *nomad.Client // nil if Nomad is not consulted
	Registration, Cleanup secret.Token
	// DataDir with an empty Path stands for the one that the agent names, which
	// is used if it can be read.
	DataDir datadir.Dir
	Rules   scope.Rules
	Select  Selection
	Apply   bool
	// Progress may be nil. It is called from many goroutines.
	Progress func(phase string, done, total int)
	// Record, if set, is given all that is about to be deleted, and returns where it has kept that.
	// If it fails, nothing is deleted.
	Record func([]intent.Deleted) (path string, err error)
	// ClearTombstones, if set, hands the removed IDs to the daemon. A sweep cannot clear them
	// itself: that takes a registration, and the agent would store the sweep's token with it.
	ClearTombstones func(context.Context, []Tombstone) error
}

// Tombstone is a removed entry that the local agent may still be trying to deregister.
type Tombstone struct {
	registry.Key
	Checks []string `json:"checks"`
}

// Findings is the outcome of a sweep.
type Findings struct {
	Nodes     int         `json:"nodes"`
	Orphans   []*Orphan   `json:"orphans"`
	Unchecked []Unchecked `json:"unchecked"`
	Notes     []string    `json:"notes,omitempty"`
	// UndoFile is where Sweep.Record has kept the deletes.
	UndoFile string `json:"undo_file,omitempty"`
}

// sweep is a Sweep under way.
type sweep struct {
	Sweep
	self    consul.Self // zero if the agent would not say
	members map[string]consul.Member
	reader  *observe.Reader

	mu   sync.Mutex
	gaps Gaps
}

// Run finds orphans, waits out the grace if there are any, and removes them if
// asked to. When ctx ends it stops early and still says what it did. An error
// means that nothing was changed.
func (s Sweep) Run(ctx context.Context) (Findings, error) {
	if s.Select.Force && len(s.Select.IDs) == 0 {
		return Findings{}, errors.New("a forced sweep names no entry; put its ID in Select.IDs")
	}
	s.Rules.Grace = scope.ShortGrace(s.Rules)
	w := &sweep{Sweep: s, reader: &observe.Reader{Consul: s.Consul}}
	names, err := w.prepare(ctx)
	if err != nil {
		return Findings{}, err
	}
	suspects := w.survey(ctx, names)
	w.each(ctx, "confirming", suspects, func(n *sweptNode) { n.confirm(ctx) })
	if !s.Select.Force || len(suspects) == 0 {
		w.reportHidden(ctx, names)
	}
	if err := ctx.Err(); err != nil {
		return Findings{}, err
	}

	found := Findings{Nodes: len(names), Orphans: []*Orphan{}}
	for _, n := range suspects {
		found.Orphans = append(found.Orphans, n.orphans...)
	}
	capDeletes(found.Orphans, s.Rules.MaxDeletes)
	if s.Apply {
		found.UndoFile, err = w.record(suspects)
		if err != nil {
			return Findings{}, err
		}
		found.Notes = w.remove(ctx, suspects)
	}
	slices.SortFunc(w.gaps, func(a, b Unchecked) int { return cmp.Compare(a.Reason, b.Reason) })
	found.Unchecked = append([]Unchecked{}, w.gaps...)
	return found, nil
}

// prepare learns what all nodes have in common, and returns their names.
func (w *sweep) prepare(ctx context.Context) (names []string, err error) {
	names, err = w.namedNodes(ctx)
	if err != nil {
		return nil, err
	}
	w.self, err = w.Consul.Self(ctx, w.Cleanup)
	err = report.Needs(err, registry.CleanupRole, report.Rule("agent_prefix", "", "read"))
	switch {
	case errors.Is(err, consul.ErrDenied) && (w.Select.AllNodes || len(names) > 0):
		// What -force names may be alive at this very agent, which would put its row back.
		w.gaps.Add(Unchecked{Reason: "the local agent was not asked: " + err.Error(), Count: 1, Failure: w.Select.Force})
	case err != nil:
		return nil, err
	default:
		if err := w.openDataDir(); err != nil {
			return nil, err
		}
	}
	if len(names) == 0 {
		names = []string{w.self.Node}
		if w.Select.AllNodes || w.Select.DeadNodes {
			names, err = w.Consul.Nodes(ctx, w.Cleanup)
			if err != nil {
				return nil, err
			}
		}
	}
	if len(names) == 0 {
		return nil, errors.New("the token may read no node; it needs " + report.Rule("node_prefix", "", "write"))
	}
	if w.Select.DeadNodes {
		w.members, err = w.Consul.Members(ctx, w.Cleanup)
		if err != nil {
			return nil, err
		}
	}
	if w.Nomad != nil && len(names) > observe.Parallel {
		w.Nomad.Survey(ctx)
	}
	names = slices.Clone(names)
	slices.SortFunc(names, func(a, b string) int { return cmp.Compare(strings.ToLower(a), strings.ToLower(b)) })
	return slices.CompactFunc(names, strings.EqualFold), nil
}

func (w *sweep) openDataDir() error {
	found, err := w.DataDir.Find(w.self.NodeID, w.self.DataDir, func(dir datadir.Dir) error {
		_, err := dir.Read()
		return err
	})
	if err == nil {
		w.reader.Files = found
	} else if w.DataDir.Path != "" {
		return fmt.Errorf("-consul-data-dir: %w", err)
	}
	return nil
}

// survey reads every node once, and keeps only those with evidence of an orphan.
func (w *sweep) survey(ctx context.Context, names []string) []*sweptNode {
	nodes := make([]*sweptNode, len(names))
	for i, name := range names {
		nodes[i] = &sweptNode{sweep: w, name: name, local: strings.EqualFold(name, w.self.Node)}
	}
	var sawService atomic.Bool
	w.each(ctx, "reading", nodes, func(n *sweptNode) {
		s, evidence, unchecked, err := n.read(ctx, consul.Stale)
		if err != nil {
			n.failed(err)
			return
		}
		if len(s.Services()) > 0 {
			sawService.Store(true)
		}
		n.tracker.note(s, evidence)
		if len(evidence) == 0 {
			w.report(unchecked...)
			n.last = nil
		} else {
			n.since = s.Now
		}
	})
	if !sawService.Load() {
		if reads, err := w.Consul.ReadsServices(ctx, w.Cleanup); err == nil && !reads {
			w.report(Unchecked{Count: len(names), Failure: true,
				Reason: "the token may read no service; it needs " + report.Rule("service_prefix", "", "read")})
		}
	}
	return slices.DeleteFunc(nodes, func(n *sweptNode) bool { return n.since.IsZero() })
}

func (w *sweep) report(unchecked ...Unchecked) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.gaps.Add(unchecked...)
}

// Counter returns a function that reports one more step of a phase. progress may be nil.
func Counter(progress func(phase string, done, total int), phase string, total int) func() {
	if progress == nil || total == 0 {
		return func() {}
	}
	progress(phase, 0, total)
	var done atomic.Int64
	return func() { progress(phase, int(done.Add(1)), total) }
}

func (w *sweep) each(ctx context.Context, phase string, nodes []*sweptNode, f func(*sweptNode)) {
	step := Counter(w.Progress, phase, len(nodes))
	task.ForEach(nodes, observe.Parallel, func(_ int, n *sweptNode) {
		if ctx.Err() == nil {
			f(n)
			step()
		}
	})
}
