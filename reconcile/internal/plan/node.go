package plan

import (
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/problem"
)

// NodeInput is what the node is planned from, besides the Facts.
type NodeInput struct {
	Seen *node.Observation // of the whole node
	// Directories has the services directory of each name that has one, in the order of the settings.
	Directories []Directory
	Applied     map[registry.Key]intent.Applied
	// Lost has the entries that were lost with the data directory.
	Lost registry.Set
	// Last is the previous plan, or zero if a reading has failed since.
	Last NodeDecision
}

// NodeDecision is the plan of what belongs to no single unit.
type NodeDecision struct {
	Summary
	// Steps are to be taken in order.
	Steps    []Step
	Problems []problem.Problem
	Declared Declared
	// GivenUp has the lost units that are not restored.
	GivenUp []GivenUp
	// Needed has every task that is called for, now or after a wait.
	Needed []task.Task
	// PlanAt is when the node should be read and planned again. Zero is never.
	PlanAt time.Time

	// since has the time from which the need for a declaration's task has been seen without a break.
	since map[task.Task]time.Time
	// broken lists the files that cannot be used, and has done so from brokenSince.
	broken      []string
	brokenSince time.Time
}

// Interrupted returns what may be kept of a plan after a reading has failed.
func (d NodeDecision) Interrupted() NodeDecision {
	return NodeDecision{broken: d.broken, brokenSince: d.brokenSince}
}

type nodePlanner struct {
	planner
	NodeInput
	local    *node.Local
	decision NodeDecision
}

// Node plans the node. Its Declared is to be put in the Facts before any unit is planned.
func Node(now time.Time, facts *Facts, in NodeInput) NodeDecision {
	p := &nodePlanner{
		planner:   planner{Facts: facts, Clock: task.Clock{Now: now}, agent: in.Seen.Local.Agent, parts: map[registry.Key]part{}},
		NodeInput: in, local: in.Seen.Local,
	}
	p.planBrokenFiles()
	p.planDeclared()
	p.planRestores()
	p.planOtherNamespaces()
	if facts.Trouble != "" {
		p.problem(problem.Node, "%s", facts.Trouble)
	}
	p.decision.Summary, p.decision.Needed, p.decision.PlanAt = p.summary, p.needed, p.Next
	return p.decision
}

// Needs lists the rights that Facts.Rights must have been asked about before Node.
func (in NodeInput) Needs(facts *Facts) Needs {
	needs := Needs{}
	for _, u := range in.Lost.Units(facts.Self.MarksSidecars()) {
		role := facts.assignLost(u).Role
		needs[role] = append(needs[role], readsOf(facts.Self, u.Entries())...)
	}
	for _, dir := range in.Directories {
		for _, item := range dir.Items {
			needs[dir.Role] = append(needs[dir.Role], in.rightsToTakeOver(declaration{item, dir.Role})...)
			// Those rights decide whether it is in force, so this does not wait for the answer.
			needs[dir.Role] = append(needs[dir.Role], tokenhealth.ReadsOfDeclaration(item)...)
		}
	}
	for _, d := range in.inForce(facts).wanted {
		needs[d.role] = append(needs[d.role], tokenhealth.ReadsOfDeclaration(d.Declaration)...)
		if !facts.HasFiles {
			needs[d.role] = append(needs[d.role], tokenhealth.ReadsOfProxy(d.Proxy(), facts.Self)...)
		}
	}
	return needs
}

func (p *nodePlanner) problem(code problem.Code, format string, args ...any) {
	p.problemOf("", code, format, args...)
}

// problemOf is for a problem that is one named token's.
func (p *nodePlanner) problemOf(role string, code problem.Code, format string, args ...any) {
	p.decision.Problems = append(p.decision.Problems, problem.New(code, format, args...).Of(role))
}

// planBrokenFiles counts a file that cannot be read as a user of every token that
// regkeep had when it broke.
func (p *nodePlanner) planBrokenFiles() {
	broken := p.local.Broken
	p.decision.broken, p.decision.brokenSince = broken, p.Last.brokenSince
	if !slices.Equal(broken, p.Last.broken) {
		p.decision.brokenSince = p.Now
	}
	for _, message := range broken {
		p.problem(problem.DataDir, "%s; the entry in it cannot be moved, and no token that it may hold is let go until the file is mended or removed", message)
	}
	for fingerprint, holder := range p.Policy.Held {
		if len(broken) > 0 && !holder.Since.After(p.decision.brokenSince) {
			p.count(fingerprint, 1, 0)
		}
	}
}

func (p *nodePlanner) planOtherNamespaces() {
	var ours []string
	for _, e := range p.local.OtherNamespaces {
		if !e.Maintenance && p.isHeld(e.Token) {
			p.count(e.Token.Fingerprint(), 1, 0)
			ours = append(ours, fmt.Sprintf("%s in the namespace %q", e.Key, e.Namespace))
		}
	}
	if len(ours) > 0 {
		p.problem(problem.Scope, "%s (%d in all) is on one of regkeep's tokens but outside -consul-namespace, and is not moved; "+
			"register it under another token, or run a second regkeep for that namespace", slices.Min(ours), len(ours))
	}
}
