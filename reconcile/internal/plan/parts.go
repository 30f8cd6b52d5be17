package plan

import (
	"cmp"
	"fmt"
	"slices"

	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/registry"
)

// This file chooses the parts of a unit that a move carries.

// leave records that an entry stays on its token for now.
func (p *unitPlanner) leave(e *registry.Entry, why stay) {
	if trouble := p.tokenTrouble(e); trouble != "" {
		p.leaveKey(e.Key, e.Token.Fingerprint(), trouble, why)
	}
}

// splitChecks returns the checks that a replay of u's head would carry, those that
// it would leave, and the most serious reason for that. A check that is on the
// current token is in neither list.
func (p *unitPlanner) splitChecks(u *registry.Unit) (along []*registry.Entry, left map[*registry.Entry]stay, worst stay) {
	left = map[*registry.Entry]stay{}
	for _, check := range u.Checks {
		if check.Maintenance || p.withdrawn[check.Key] || p.Policy.InPlace(check) && check.File != "" {
			continue
		}
		why := p.stayOf(check)
		if why.kind == notStaying {
			along = append(along, check)
			continue
		}
		left[check] = why
		if why.kind > worst.kind {
			worst = why
		}
	}
	return along, left, worst
}

// missingReads is the stay of an entry that would read too little with the current token.
func (p *unitPlanner) missingReads(e *registry.Entry) stay {
	if e.Proxy.Kind == "connect-proxy" && len(e.Proxy.Upstreams) == 0 && p.Status(e.Token).Dead {
		return stay{} // it has no upstream to lose, and needs a token to renew its certificate
	}
	role := p.parts[e.Key].role
	if reason, _ := p.Rights.Missing(role, tokenhealth.ReadsOf(e, p.Self)); reason != "" && p.Policy.Token(role) != nil {
		return stay{untilOwnerActs, fmt.Sprintf("%s stays on it, since it reads the catalog with its token and %s", e.Key, reason)}
	}
	return stay{}
}

// leaveAll records that a whole unit stays. Its checks keep their own reasons.
func (p *unitPlanner) leaveAll(u *registry.Unit, why stay, left map[*registry.Entry]stay) {
	for _, e := range u.Movable() {
		p.leave(e, cmp.Or(left[e], why))
	}
}

// selectSidecar returns what a replay carries of a nested sidecar, or nil.
func (p *unitPlanner) selectSidecar(u *registry.Unit) *registry.Unit {
	if u == nil {
		return nil
	}
	if why := cmp.Or(p.mismatch(u.Head), p.missingReads(u.Head), p.refusal(u.Head)); why.kind != notStaying {
		p.leaveAll(u, why, nil)
		return nil
	}
	along, left, worst := p.splitChecks(u)
	if len(along) == 0 && !p.Policy.InPlace(u.Head) {
		// Sent without a check, it would get the default ones. And it cannot wait:
		// a proxy's configuration stops with its token.
		along = slices.DeleteFunc(u.Movable()[1:], func(check *registry.Entry) bool {
			return left[check].kind == untilOwnerActs || check.Probe.AliasNode != "" || p.withdrawn[check.Key]
		})
		along = along[:min(len(along), 1)]
	}
	if len(along) == 0 {
		p.leaveAll(u, cmp.Or(worst, stay{untilOwnerActs, "its sidecar has no check that may be registered again"}), left)
		return nil
	}
	for check, why := range left {
		if !slices.Contains(along, check) {
			p.leave(check, why)
		}
	}
	return &registry.Unit{Head: u.Head, Checks: along}
}

// selectParts returns what a replay of a unit carries, or nil if all of it stays.
func (p *unitPlanner) selectParts(u *registry.Unit) *registry.Unit {
	if u.Head.Kind == registry.KindCheck {
		if why := p.stayOf(u.Head); why.kind != notStaying {
			p.leave(u.Head, why)
			return nil
		}
		return u
	}
	if why := cmp.Or(p.mismatch(u.Head), p.missingReads(u.Head), p.refusal(u.Head)); why.kind != notStaying {
		p.leaveAll(u, why, nil)
		return nil
	}
	along, left, worst := p.splitChecks(u)
	for check, why := range left {
		p.leave(check, why)
	}
	put := &registry.Unit{Head: u.Head, Checks: along, Sidecar: p.selectSidecar(u.Sidecar)}
	// A service that is sent without a check, just as its owner deregisters it, is
	// revived as passing. So it waits for its checks, unless a proxy needs the token.
	checksWait := slices.ContainsFunc(u.Checks, func(check *registry.Entry) bool {
		return left[check].kind != notStaying && p.tokenTrouble(check) != ""
	})
	if len(along) == 0 && checksWait && put.Sidecar == nil && !u.Head.Mesh {
		p.leave(u.Head, worst)
		return nil
	}
	return put
}
