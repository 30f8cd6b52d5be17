package plan

import (
	"cmp"
	"slices"

	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/nomad"
	"regkeep/tokens/problem"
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
		case p.whyNotLent(u.Head, assignment.Role) != "" && (assignment.Whole || u.Head.Maintenance):
			givenUp.Reason = p.whyNotLent(u.Head, assignment.Role)
		case u.Head.Maintenance: // in any scope: without it, restored services would get traffic
			maintenance = append(maintenance, u)
			continue
		case !assignment.Whole:
			givenUp.Reason = "it is out of scope"
		case assignment.Mixed():
			givenUp.Reason = "its parts were on tokens of different names"
		case u.Head.Kind == registry.KindService && !p.keepsACheck(u, assignment.Role):
			givenUp.Reason = "it has no check, and would get traffic even if it is no longer running"
		default:
			others = append(others, p.withoutRefused(u, assignment))
			continue
		}
		p.decision.GivenUp = append(p.decision.GivenUp, givenUp)
	}
	for _, u := range slices.Concat(maintenance, others) {
		p.planRestore(u)
	}
}

// whyNotLent says why a lost entry may not be registered under a name's token, or is "".
func (p *nodePlanner) whyNotLent(e *registry.Entry, role string) string {
	service := registry.ServiceKey(e.ServiceID)
	record, _ := p.Record(e.Key)
	ofService, _ := p.Record(service)
	w := written{Entry: e, token: record.Token, serviceToken: ofService.Token}
	w.service = cmp.Or(p.Lost[service], p.local.Files[service])
	err := p.lendForRegistration(w, role)
	if stands := p.local.Files[service]; err == nil && stands != nil { // the agent would send it along with its check
		w = stored(stands, nil)
		err = p.lendForRows(w, role)
	}
	if err != nil {
		return p.whyRefused(w, err)
	}
	return ""
}

func (p *nodePlanner) keepsACheck(u *registry.Unit, role string) bool {
	return slices.ContainsFunc(u.Checks, func(c *registry.Entry) bool { return !c.Maintenance && p.whyNotLent(c, role) == "" })
}

// withoutRefused gives up the checks and the sidecar that may not be restored, and returns the rest of a unit.
func (p *nodePlanner) withoutRefused(u *registry.Unit, assignment scope.Assignment) *registry.Unit {
	rest := &registry.Unit{Head: u.Head}
	for _, check := range u.Checks {
		if reason := p.whyNotLent(check, assignment.Role); reason != "" {
			p.decision.GivenUp = append(p.decision.GivenUp, GivenUp{&registry.Unit{Head: check}, reason})
		} else {
			rest.Checks = append(rest.Checks, check)
		}
	}
	if u.Sidecar == nil {
		return rest
	}
	reason := p.whyNotLent(u.Sidecar.Head, assignment.Role)
	if assignment.SidecarApart {
		reason = "it was on a token of its own"
	}
	if reason != "" {
		p.decision.GivenUp = append(p.decision.GivenUp, GivenUp{u.Sidecar, reason})
	} else {
		rest.Sidecar = p.withoutRefused(u.Sidecar, assignment)
	}
	return rest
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
		p.problem(problem.Restore, "%s could not be restored: %v", t.Key, retry.Err)
	}
	switch missing, _ := p.Rights.Missing(role, readsOf(p.Self, u.Entries())); {
	case token == nil && role != registry.RegistrationRole:
		p.problem(problem.Restore, "%s is not restored yet, since %s", t.Key, p.noToken(role, "register it with"))
	case token == nil:
	case missing != "":
		p.problem(problem.Restore, "%s is not restored yet, since it reads the catalog with its token and %s", t.Key, missing)
	case !p.Unguarded && p.attempt(t):
		p.decision.Steps = append(p.decision.Steps, Step{Task: t, Token: *token, Role: role, Put: u, Reason: "the agent lost its file"})
	}
}
