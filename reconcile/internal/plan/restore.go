package plan

import (
	"slices"

	"regkeep/reconcile/internal/report"
	"regkeep/reconcile/internal/scope"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

// GivenUp is a unit that was lost with the data directory and is not restored.
type GivenUp struct {
	Unit *registry.Unit
	// Reason is set if it should come back and cannot. Else that is someone else's job.
	Reason string
}

// planRestores puts maintenance mode first, so that nothing is served before it.
func (p *nodePlanner) planRestores() {
	var maintenance, others []*registry.Unit
	for _, u := range p.Lost.Units(p.Self.MarksSidecars()) {
		assignment := p.assignLost(u)
		givenUp := GivenUp{Unit: u}
		switch {
		case assignment.Excluded || p.ownerRestores(u.Head):
		case u.Head.Maintenance: // in any scope: without it, restored services would get traffic
			maintenance = append(maintenance, u)
			continue
		case !assignment.Whole:
			givenUp.Reason = "it is out of scope"
		case assignment.Mixed():
			givenUp.Reason = "its parts were on tokens of different names"
		case u.Head.Kind == registry.KindService && !slices.ContainsFunc(u.Checks, func(c *registry.Entry) bool { return !c.Maintenance }):
			givenUp.Reason = "it has no check, and would get traffic even if it is no longer running"
		default:
			others = append(others, u)
			continue
		}
		p.decision.GivenUp = append(p.decision.GivenUp, givenUp)
	}
	for _, u := range slices.Concat(maintenance, others) {
		p.planRestore(u)
	}
}

func (f *Facts) assignLost(u *registry.Unit) scope.Assignment {
	return f.Policy.AssignBy(u, func(e *registry.Entry) secret.Fingerprint {
		record, _ := f.Record(e.Key)
		return record.Token
	})
}

// ownerRestores reports whether a lost entry's owner will bring it back, or has decided already.
func (p *nodePlanner) ownerRestores(head *registry.Entry) bool {
	_, declared := p.Applied[head.Key]
	switch service := registry.ServiceKey(head.ServiceID); {
	case declared, p.decision.Declared.Wanted[head.Key], nomad.Owns(head.Owner()), p.local.Knows(head.Key):
		return true
	case head.NestsUnder(head.ProxyFor, p.Self.MarksSidecars()):
		return p.local.Files[registry.ServiceKey(head.ProxyFor)] != nil // registered anew, without this sidecar
	case head.Kind == registry.KindCheck && head.ServiceID != "":
		if record, _ := p.Record(head.Key); record.LostAlone {
			return !p.agent.Has(service)
		}
		// Only a service from Consul's configuration is there to attach to. One with a
		// file was registered anew, without this check.
		return p.local.Files[service] != nil || !p.agent.Has(service)
	}
	return false
}

func (p *nodePlanner) planRestore(u *registry.Unit) {
	t, role := task.Task{Action: task.Restore, Key: u.Head.Key}, p.assignLost(u).Role
	token := p.Policy.Token(role)
	p.want(role)
	if u.Head.Maintenance && u.Head.ServiceID == "" && (role != registry.RegistrationRole || !p.Policy.Has(role)) {
		role, token = registry.CleanupRole, p.Cleanup // it takes node:write
	}
	if retry := p.Retries.Of(t); retry.Stuck() {
		p.problem(report.CodeRestore, "%s could not be restored: %v", t.Key, retry.Err)
	}
	switch missing, _ := p.Rights.Missing(role, readsOf(p.Self, u.Entries())); {
	case token == nil && role != registry.RegistrationRole:
		p.problem(report.CodeRestore, "%s is not restored yet, since %s", t.Key, p.noToken(role, "register it with"))
	case token == nil:
	case missing != "":
		p.problem(report.CodeRestore, "%s is not restored yet, since it reads the catalog with its token and %s", t.Key, missing)
	case !p.Unguarded && p.attempt(t):
		p.decision.Steps = append(p.decision.Steps, Step{Task: t, Token: *token, Role: role, Put: u, Reason: "the agent lost its file"})
	}
}
