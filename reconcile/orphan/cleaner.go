package orphan

import (
	"context"
	"slices"
	"time"

	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/problem"
)

// Cleaner finds and removes the local node's orphans for the daemon. Every delete is
// planned from a consistent reading of the whole node. It is not safe for concurrent use.
type Cleaner struct {
	observer *observe.Observer
	log      *intent.Log
	facts    *plan.Facts

	tracker    tracker
	retries    task.Retries
	agentToken agentToken
	departed   map[registry.Key]bool
	// nomadMatters is set if the last whole reading had more from Nomad than running allocations.
	nomadMatters bool
	// sight is from the last whole reading whose evidence called for it.
	sight sight
}

// NewCleaner returns a Cleaner. The caller keeps the facts current.
func NewCleaner(observer *observe.Observer, log *intent.Log, facts *plan.Facts) *Cleaner {
	return &Cleaner{observer: observer, log: log, facts: facts, retries: task.Retries{}}
}

// Plan is what a reading of the whole node calls for.
type Plan struct {
	Orphans  []*Orphan
	Problems []problem.Problem
	// Unchecked has the entries on which nothing could be decided, other than those in Problems.
	Unchecked []Unchecked
	// ReadAgain has the units to read again, and when.
	ReadAgain map[registry.Key]time.Time
	// Next is when the whole node should be read again. Zero is never.
	Next time.Time

	seen       *node.Observation
	deletes    []*Orphan
	tombstones []tombstoneClear
}

// Writes reports whether the plan has anything to carry out.
func (p Plan) Writes() bool { return len(p.deletes)+len(p.tombstones) > 0 }

// Interrupt is called when the node could not be read. Every grace starts again.
func (c *Cleaner) Interrupt() { c.tracker.streaks = nil }

// Problems reports what earlier deletes have shown.
func (c *Cleaner) Problems() []problem.Problem { return c.agentToken.problems(c.facts.Self.Node) }

// Some takes in a reading of some units. It returns the units to read again and when,
// and whether the whole node should be read now.
func (c *Cleaner) Some(seen *node.Observation, departures intentlog.Departures) (readAgain map[registry.Key]time.Time, whole bool) {
	c.agentToken.serversAnswered(departures.LastCompleted)
	evidence, unchecked := Find(seen, c.facts.Policy.Rules, departures.Keys)
	c.tracker.note(seen, evidence)
	whole = slices.ContainsFunc(unchecked, func(u Unchecked) bool { return u.Failure })
	readAgain = map[registry.Key]time.Time{}
	for _, e := range evidence {
		if seen.Now.Before(c.sparedUntil(e.key)) {
			continue
		}
		if e.departed && !c.tracker.due(e, seen, c.facts.Policy.Rules) {
			readAgain[e.unit] = seen.Now.Add(readingGap)
		} else {
			whole = true
		}
	}
	return readAgain, whole
}

// NomadMatters reports whether what Nomad says of the allocations calls for a reading of the whole node.
func (c *Cleaner) NomadMatters(allocations []string) bool {
	return c.nomadMatters || hasNews(c.observer.Allocations(allocations))
}

func hasNews(said *nomad.NodeReport) bool {
	if said == nil {
		return false
	}
	for _, answer := range said.Allocations {
		if answer.Err != nil || slices.Contains([]string{nomad.Complete, nomad.Failed, nomad.Lost, nomad.NotFound}, answer.Status) {
			return true
		}
	}
	return said.NodeErr != nil
}

// Whole takes in a reading of the whole node, and plans.
func (c *Cleaner) Whole(ctx context.Context, seen *node.Observation, departures intentlog.Departures) Plan {
	if seen.Catalog == nil {
		c.Interrupt()
		c.agentToken.serversFailed(seen.Now)
		return Plan{}
	}
	c.agentToken.serversAnswered(departures.LastCompleted)
	c.departed, c.nomadMatters = departures.Keys, hasNews(seen.Nomad)
	if seen.FromLeader() && seen.Nomad != nil {
		c.confirmWithNomad(ctx, seen)
	}
	evidence, unchecked := Find(seen, c.facts.Policy.Rules, c.departed)
	c.updateSight(ctx, seen, evidence)
	evidence, withheld := withhold(seen, c.facts.Policy.Rules, evidence, c.sight)
	c.tracker.note(seen, evidence)

	p := &cleanupPlanner{Cleaner: c, Clock: task.Clock{Now: seen.Now}, needed: map[task.Task]bool{}}
	p.plan = Plan{seen: seen, ReadAgain: map[registry.Key]time.Time{}}
	p.reportUnchecked(slices.Concat(unchecked, withheld))
	p.planDeletes(evidence)
	p.planTombstones()
	c.retries.Keep(registry.Key{}, func(t task.Task) bool { return p.needed[t] })
	p.plan.Next = p.Next
	return p.plan
}

// updateSight asks what ACLs hide, if any evidence depends on that. A good answer is kept
// through the grace. It is asked for again with the consistent reading that every delete needs.
func (c *Cleaner) updateSight(ctx context.Context, seen *node.Observation, evidence []Evidence) {
	rules := c.facts.Policy.Rules
	outdated := seen.FromLeader() || c.sight.level == consul.SeesPart
	if outdated && anyNeedsWholeList(seen, rules, evidence) {
		c.sight = askSight(ctx, c.observer.Consul, c.observer.Token(), c.facts.Self, seen, rules, evidence)
	}
}

// confirmWithNomad asks afresh about each allocation that is about to cause a delete.
func (c *Cleaner) confirmWithNomad(ctx context.Context, seen *node.Observation) {
	rules := c.facts.Policy.Rules
	evidence, _ := Find(seen, rules, c.departed)
	var ids []string
	for _, e := range evidence {
		if e.kind == DeadAlloc && seen.Now.After(c.sparedUntil(e.key)) && seen.Now.Sub(c.tracker.streaks[e.id()].first) >= grace(rules, DeadAlloc) {
			ids = append(ids, nomad.AllocationOf(e.key.ID))
		}
	}
	if len(ids) > 0 {
		c.observer.AskNomad(ctx, seen, ids)
	}
}

// sparedUntil is zero for an entry that undo has not put back.
func (c *Cleaner) sparedUntil(key registry.Key) time.Time {
	until, _ := c.log.Spared.Get(key.Folded())
	return until
}

type cleanupPlanner struct {
	*Cleaner
	task.Clock
	plan   Plan
	needed map[task.Task]bool
}

func (p *cleanupPlanner) problem(code problem.Code, format string, args ...any) {
	p.plan.Problems = append(p.plan.Problems, problem.New(code, format, args...))
}

func (o *Orphan) deleteTask() task.Task { return task.Task{Action: task.Delete, Key: o.key} }

// attempt notes that a task is needed, and reports whether it may be tried now.
func (p *cleanupPlanner) attempt(t task.Task) bool {
	p.needed[t] = true
	return p.Reached(p.retries.Of(t).Until)
}

func (p *cleanupPlanner) reportUnchecked(unchecked []Unchecked) {
	for _, u := range unchecked {
		if u.Failure {
			p.problem(problem.Orphan, "%s could not be checked (%d in all): %s", u.Examples[0], u.Count, u.Reason)
		} else {
			p.plan.Unchecked = append(p.plan.Unchecked, u)
		}
	}
	if said := p.plan.seen.Nomad; said != nil && said.NodeErr != nil {
		p.problem(problem.Nomad, "%v; no allocation counts as gone until Nomad answers", said.NodeErr)
	}
}

func (p *cleanupPlanner) planDeletes(evidence []Evidence) {
	rules := p.facts.Policy.Rules
	p.plan.Orphans = toOrphans(p.plan.seen, evidence, &p.tracker, rules)
	for _, o := range p.plan.Orphans {
		if until := p.sparedUntil(o.key); !p.Reached(until) {
			o.Result, o.Detail, o.onAbsence = Waiting, "regkeep undo put it back, so it is left alone until "+until.UTC().Format(time.RFC3339), false
		}
	}
	if reason := capDeletes(p.plan.Orphans, rules.MaxDeletes); reason != "" {
		p.problem(problem.MaxDeletes, "%s", reason)
	}
	waiting := map[registry.Key]bool{}
	for _, o := range p.plan.Orphans {
		t := o.deleteTask()
		switch failure := p.retries.Of(t).Err; {
		case o.Result == Waiting:
			waiting[o.key] = !p.Now.Before(p.sparedUntil(o.key))
		case o.Result == CameBack:
			p.problem(problem.Orphan, "%s: %s", o.key, o.Detail)
		case o.Result != Planned || !p.facts.GC || p.facts.Cleanup == nil:
		case p.attempt(t):
			p.plan.deletes = append(p.plan.deletes, o)
		case failure != nil:
			o.Result, o.Detail = Failed, failure.Error()
			p.problem(problem.Orphan, "%s could not be removed: %s", o.key, o.Detail)
		}
	}
	for _, e := range evidence {
		switch {
		case !waiting[e.key]:
		case e.departed:
			p.plan.ReadAgain[e.unit] = p.Now.Add(readingGap)
		default: // a long grace needs no more readings than a short one
			p.Reached(p.Now.Add(max(readEvery, grace(rules, e.kind)/25)))
		}
	}
}

// Outdated reports whether the evidence against any of a plan's orphans has ended.
func (c *Cleaner) Outdated(p Plan) bool {
	return slices.ContainsFunc(p.Orphans, func(o *Orphan) bool { return c.tracker.streaks[o.evidenceID()].count == 0 })
}

// Remaining returns what is left to report once the plan has been carried out.
func (p Plan) Remaining() Plan {
	left := slices.DeleteFunc(slices.Clone(p.Orphans), func(o *Orphan) bool { return o.Result == Removed || o.Result == Kept })
	return Plan{Orphans: left, Problems: p.Problems, Unchecked: p.Unchecked}
}
