package plan

import (
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/queue"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// Decision is the plan of one unit.
type Decision struct {
	Summary
	// Moves go through the work queue, with the Priority.
	Moves    []Step
	Priority queue.Priority
	// Repairs may be made only if the unit was just read from the leader.
	Repairs []Step
	// Needed has every task that is called for, now or after a wait.
	Needed []task.Task
	// The unit should be planned again at PlanAt, and read again at ReadAt. Zero is never.
	PlanAt, ReadAt time.Time
	// AskAgent has dead tokens of which it matters when the agent begins to refuse them.
	AskAgent []secret.Token
	// Workloads wait for their tokens to be extended.
	Workloads []Workload
}

type unitPlanner struct {
	planner
	unit       *node.Unit
	files      registry.Set
	heartbeats Heartbeats
	// withheld has the entries of the units that scope.Assignment.Withheld is set for.
	withheld map[registry.Key]bool
	// withdrawn has the entries that were written under a withdrawn token, and the checks that stay with them.
	withdrawn map[registry.Key]bool
	decision  Decision
}

// Unit plans one unit. heartbeats has the last heartbeat of each check in HeartbeatsNeeded.
func Unit(now time.Time, facts *Facts, u *node.Unit, heartbeats Heartbeats) Decision {
	p := &unitPlanner{
		planner: planner{Facts: facts, Clock: task.Clock{Now: now}, agent: registry.NewView(u.Services, u.Checks), parts: map[registry.Key]part{}},
		unit:    u, files: u.Stored(), heartbeats: heartbeats, withheld: map[registry.Key]bool{},
		withdrawn: map[registry.Key]bool{},
	}
	p.findWithdrawn()
	units := p.files.Units(facts.Self.MarksSidecars())
	for _, one := range units {
		p.decision.Moves = append(p.decision.Moves, p.planParentless(one, p.planMoves(one))...)
	}
	p.planEntries()
	for _, one := range units {
		p.findUnexplained(one)
		p.findMissingReads(one)
		p.findRefusedHeartbeats(one)
	}
	p.decision.Summary, p.decision.Needed, p.decision.PlanAt = p.summary, p.needed, p.Next
	p.decision.Priority = p.priority()
	return p.decision
}

// Needs has the rights that Facts.Rights must have been asked about before a plan, by name.
type Needs map[string][]consul.Right

// AddEntries adds what entries read with, for each name that they may belong to.
func (n Needs) AddEntries(facts *Facts, entries []*registry.Entry) {
	rights := readsOf(facts.Self, entries)
	if len(rights) == 0 {
		return
	}
	for _, e := range entries {
		role := facts.Policy.RoleOf(e.Key, e)
		n[role] = append(n[role], rights...)
	}
}

func readsOf(self consul.Self, entries []*registry.Entry) (rights []consul.Right) {
	for _, e := range entries {
		rights = append(rights, tokenhealth.ReadsOf(e, self)...)
	}
	return rights
}

// priority is that of the most urgent entry that moves.
func (p *unitPlanner) priority() queue.Priority {
	most := queue.Priority{Class: queue.OldToken, TokenSince: p.Now}
	for _, move := range p.decision.Moves {
		for _, e := range move.Put.Entries() {
			if p.Policy.InPlace(e) {
				continue
			}
			holder, held := p.Policy.Held[e.Token.Fingerprint()]
			priority := queue.Priority{Class: queue.OldToken, TokenSince: holder.Since}
			if !held || p.hasEnded(e.Token) {
				priority.Class = queue.DeadToken
			}
			if priority.Compare(most) < 0 {
				most = priority
			}
		}
	}
	if len(p.unit.Differences) > 0 {
		most.Class = queue.Drift
	}
	return most
}

func (p *unitPlanner) findUnexplained(u *registry.Unit) {
	record, _ := p.Record(u.Head.Key)
	if assignment := p.Policy.Assign(u); record.Unexplained && !assignment.Whole && !assignment.Excluded {
		p.summary.cases = append(p.summary.cases, oneCase{kind: unexplainedMove, entry: u.Head, detail: p.Policy.AdoptionRule(u.Head)})
	}
}

// findMissingReads reports an entry that is on its token already, and cannot read with it.
func (p *unitPlanner) findMissingReads(u *registry.Unit) {
	for _, e := range u.Entries() {
		if reason, answered := p.Rights.Missing(p.parts[e.Key].role, tokenhealth.ReadsOf(e, p.Self)); reason != "" && answered && p.Policy.InPlace(e) {
			p.summary.cases = append(p.summary.cases, oneCase{kind: readsTooLittle, entry: e, detail: reason})
		}
	}
}
