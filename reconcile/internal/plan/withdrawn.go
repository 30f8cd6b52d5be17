package plan

import (
	"errors"
	"slices"

	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/rights"
)

// The agent sends a service's definition along with each write of a check, under the check's
// token. So when a withdrawn token has written a service, none of its checks may be on one of
// regkeep's tokens: they are not moved there, and if one is there already the service is put back.

// findWithdrawn fills in p.withdrawn.
func (p *unitPlanner) findWithdrawn() {
	for key, e := range p.files {
		if errors.Is(p.lendForRows(p.written(e), ""), rights.ErrWithdrawn) {
			p.withdrawn[key] = true
			p.summary.cases = append(p.summary.cases, oneCase{kind: writtenAfterWithdrawal, entry: e})
		}
	}
	for key, e := range p.files {
		if p.withdrawn[registry.ServiceKey(e.ServiceID)] && !p.Policy.InPlace(e) {
			p.withdrawn[key] = true
		}
	}
}

// planRevert registers a service as it was before a withdrawn token changed it.
func (p *unitPlanner) planRevert(u *registry.Unit, assignment scope.Assignment) []Step {
	head, to := u.Head, p.Policy.Token(assignment.Role)
	withdrawal, _ := p.Withdrawal(head.Token.Fingerprint())
	before := withdrawal.Entry(head.Key)
	exposed := slices.ContainsFunc(u.Checks, p.Policy.InPlace)
	if before == nil || !exposed || !assignment.Whole || p.Policy.Declared[head.Key] != "" {
		return nil
	}
	put := &registry.Unit{Head: before.WithToken(head.Token)}
	t := task.Task{Action: task.Move, Key: head.Key, Unit: p.unit.Key}
	allowed := p.obstacle(put, assignment.Role) == "" && p.lendForRegistration(p.written(put.Head), assignment.Role) == nil
	if !allowed || !p.attempt(t) || !p.hasSettled(u) {
		return nil
	}
	return []Step{{
		Task: t, Token: *to, Role: assignment.Role, Put: put, Stored: u, Reverts: true,
		Reason: "a withdrawn token has changed it, so it is put back as it was",
	}}
}
