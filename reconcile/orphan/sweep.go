package orphan

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/internal/plan"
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

// reportHidden keeps a run from passing for complete if its token is shown only some services.
// Rules on services hold on every node, so one node is asked about.
func (w *sweep) reportHidden(ctx context.Context, names []string) {
	if slices.ContainsFunc(w.gaps, func(u Unchecked) bool { return u.Failure }) {
		return
	}
	if len(w.Select.Services) > 0 {
		w.reportHiddenSelection(ctx)
		return
	}
	gap := Unchecked{Count: len(names), Failure: true}
	level, err := w.Consul.SightOf(ctx, w.Cleanup, w.self, names[0])
	if w.Select.Force && level == consul.SeesAllUnlessDenied {
		// SightOf misses only a row whose ID is denied as a name too.
		var lacking []consul.Right
		byID := consul.Right{Resource: "service", Segment: w.Select.IDs[0], Access: "read"}
		lacking, err = w.Consul.Lacks(ctx, w.Cleanup, byID)
		if len(lacking) > 0 {
			level = consul.SeesPart
		}
	}
	switch {
	case err != nil:
		gap.Reason = "it is not known whether ACLs hide services from the token: " + err.Error()
	case level == consul.SeesPart:
		gap.Reason = "ACLs may hide services from the token; give it " + report.Rule("service_prefix", "", "read") +
			" and no rule that denies a service"
		if !w.Select.Force {
			gap.Reason += ", or name the services to look at with -service"
		}
	default:
		return
	}
	w.report(gap)
}

// reportHiddenSelection is for a run that names its services, which may have a token for those alone.
// A pattern is tried with a name that nobody has thought of, which only a rule for its prefix covers.
func (w *sweep) reportHiddenSelection(ctx context.Context) {
	for _, pattern := range w.Select.Services {
		right := consul.Right{Resource: "service", Segment: pattern, Access: "read"}
		rule := right.Rule()
		if prefix, _, isPattern := strings.Cut(pattern, "*"); isPattern {
			right.Segment, rule = prefix+rand.Text(), report.Rule("service_prefix", prefix, "read")
		}
		gap := Unchecked{Count: 1, Examples: []string{pattern}, Failure: true}
		switch lacking, err := w.Consul.Lacks(ctx, w.Cleanup, right); {
		case err != nil:
			gap.Reason = "it is not known whether ACLs hide services from the token: " + err.Error()
		case len(lacking) > 0:
			gap.Reason = "ACLs may hide what -service names from the token; give it " + rule
		default:
			continue
		}
		w.report(gap)
	}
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
