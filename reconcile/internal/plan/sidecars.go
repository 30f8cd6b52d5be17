package plan

import (
	"fmt"
	"slices"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/intent"
)

// The agent deregisters a nested sidecar with its parent. One that has to move on its own
// loses that tie, so the intent log keeps it, and regkeep deregisters the sidecar.

// untied returns the record of a move that takes a nested sidecar from its parent, or nil.
func (p *unitPlanner) untied(head *registry.Entry) *intent.Untied {
	parent := head.ProxyFor
	if p.files[registry.ServiceKey(parent)] == nil || !head.NestsUnder(parent, p.Self.MarksSidecars()) {
		return nil
	}
	return &intent.Untied{Definition: head.Definition, Certain: head.Nested}
}

// IsUntied reports whether a stored service is still the sidecar that a record was made of.
func IsUntied(record intent.Untied, e *registry.Entry) bool {
	was, err := registry.ParseEntry(registry.KindService, record.Definition)
	// Under tag override, a move takes the catalog's tags.
	return err == nil && e != nil && was.WithTags(nil).SameDefinition(e.WithTags(nil))
}

// planParentless returns the unit's moves, or in their place the deregistration of a
// sidecar whose parent has gone.
func (p *unitPlanner) planParentless(u *registry.Unit, moves []Step) []Step {
	head, parent := u.Head, registry.ServiceKey(u.Head.ProxyFor)
	parentGone := head.ProxyFor != "" && p.files[parent] == nil && !p.agent.Has(parent) && p.agent.Has(head.Key)
	if !parentGone || head.Nested || !p.isHeld(head.Token) || p.Policy.Declared[head.Key] != "" {
		return moves
	}
	record, recorded := p.Untied(head.Key)
	excluded := slices.ContainsFunc(u.Entries(), func(e *registry.Entry) bool {
		return p.Policy.Exclude.Match(e.ID, parent.ID)
	})
	if !recorded || excluded || !IsUntied(record, head) {
		return moves
	}
	reason, part := fmt.Sprintf("its parent %q was deregistered", parent.ID), p.parts[head.Key]
	step := Step{
		Task:   task.Task{Action: task.Deregister, Key: head.Key, Unit: node.UnitOfFile(head)},
		Reason: reason + ", and a move had taken it from that", Role: part.role, Put: u,
	}
	switch token, retry := p.Policy.Token(part.role), p.Retries.Of(step.Task); {
	case !record.Certain:
		reason += ", and this Consul does not record whether a sidecar is nested; deregister it if it should have gone too"
	case token == nil:
		reason += ", and " + p.noToken(part.role, "deregister it with")
	default:
		step.Token, moves = *token, nil
		if p.attempt(step.Task) {
			moves = []Step{step}
		}
		if !retry.Stuck() {
			p.setBusy()
			return moves
		}
		reason += ", and its own deregistration failed: " + retry.Err.Error()
	}
	part.state, part.detail = report.StateStranded, reason
	p.parts[head.Key] = part
	return moves
}
