package plan

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// settleFor is how long a unit's files must have been left alone before it is
	// moved. One registration writes several of them.
	settleFor = 100 * time.Millisecond
	// expiringWithin is how close to its expiry a foreign token counts as dying.
	expiringWithin = time.Minute
)

// planMoves fills in the parts of a stored unit, and returns its moves that are due.
//
// The service decides for its unit. While it is on someone else's token and has
// no reason to leave that, only single checks move. So does a check of another name.
func (p *unitPlanner) planMoves(u *registry.Unit) []Step {
	assignment := p.Policy.Assign(u)
	if u.Sidecar == nil || !assignment.Whole {
		return p.planAssigned(u, assignment)
	}
	parent, sidecar := &registry.Unit{Head: u.Head, Checks: u.Checks}, u.Sidecar.Head
	ofAnotherName := assignment.RoleOf(sidecar.Key) != assignment.Role
	onLivingForeignToken := !p.isHeld(sidecar.Token) && !p.Policy.InPlace(sidecar) && p.tokenTrouble(sidecar) == ""
	switch {
	case ofAnotherName, assignment.SidecarApart, p.withdrawn[u.Head.Key], p.withdrawn[sidecar.Key]:
		return append(p.planMoves(parent), p.planMoves(u.Sidecar)...)
	case onLivingForeignToken:
		assignment.Own = false
		return append(p.planMoves(parent), p.planAssigned(u.Sidecar, assignment)...)
	}
	return p.planAssigned(u, assignment)
}

func (p *unitPlanner) planAssigned(u *registry.Unit, assignment scope.Assignment) []Step {
	head := u.Head
	if assignment.Withheld {
		p.awaitExtension(u, assignment)
	}
	switch troubled := p.describeParts(u, assignment); {
	case p.withdrawn[head.Key]:
		return p.planRevert(u, assignment)
	case !troubled || head.Kind == registry.KindService && head.Name == registry.TombstoneName:
		return nil
	case assignment.Own || assignment.Whole && p.tokenTrouble(head) != "":
		return p.planWhole(u, assignment)
	}

	var moves []Step
	headIsDead := p.Status(head.Token).Dead
	for _, e := range u.Entries() {
		trouble := p.tokenTrouble(e)
		switch {
		case trouble == "" || !assignment.Covers(e.Key):
		case e.Kind == registry.KindCheck && e.ServiceID == head.ID && !headIsDead:
			moves = append(moves, p.planLoneCheck(e, assignment)...)
		default:
			// If the service's token was revoked, that may be meant to cut it off, so nothing is repaired.
			p.parts[e.Key] = part{inScope: !headIsDead, role: assignment.RoleOf(e.Key), state: report.StateStranded, detail: fmt.Sprintf(
				"%s: %s, and it cannot move without service %q, which is on someone else's token; have its owner register it again", e.Key, trouble, head.ID)}
		}
	}
	return moves
}

// planWhole moves a service with the parts of its own name. Checks of other names follow
// once it has moved: at the same time, each move would take the other for an owner's write.
func (p *unitPlanner) planWhole(u *registry.Unit, assignment scope.Assignment) []Step {
	if !assignment.Mixed() {
		return p.planReplay(u, u, assignment.Role)
	}
	var checks []Step
	for _, e := range u.Entries() {
		if assignment.RoleOf(e.Key) != assignment.Role && p.tokenTrouble(e) != "" {
			checks = append(checks, p.planLoneCheck(e, assignment)...)
		}
	}
	if whole := p.planReplay(ownParts(u, assignment), u, assignment.Role); len(whole) > 0 {
		return whole
	}
	return checks
}

// ownParts returns a unit without the checks of other names.
func ownParts(u *registry.Unit, assignment scope.Assignment) *registry.Unit {
	if u == nil {
		return nil
	}
	checks := slices.DeleteFunc(slices.Clone(u.Checks), func(e *registry.Entry) bool { return assignment.RoleOf(e.Key) != assignment.Role })
	return &registry.Unit{Head: u.Head, Checks: checks, Sidecar: ownParts(u.Sidecar, assignment)}
}

func (p *unitPlanner) planLoneCheck(check *registry.Entry, assignment scope.Assignment) []Step {
	u := &registry.Unit{Head: check}
	return p.planReplay(u, u, assignment.RoleOf(check.Key))
}

// describeParts counts the unit's entries on their tokens, and reports whether any
// that is in scope should leave its token.
func (p *unitPlanner) describeParts(u *registry.Unit, assignment scope.Assignment) (troubled bool) {
	for _, e := range u.Entries() {
		if p.withdrawn[e.Key] { // not counted, or a leaked token could keep itself alive
			p.parts[e.Key] = part{state: report.StateStranded, detail: fmt.Sprintf(
				"%s is not carried, since it or its service was written after its token was withdrawn", e.Key)}
			continue
		}
		one := part{state: report.StateOK, inScope: assignment.Covers(e.Key), role: assignment.RoleOf(e.Key)}
		switch trouble := p.tokenTrouble(e); {
		case assignment.Excluded:
			one.state, one.detail = report.StateExcluded, trouble
		case trouble == "":
		case one.inScope:
			troubled = true
			p.want(one.role)
		default:
			one.state, one.detail = report.StateStranded, trouble+", and "+p.whyNotAdopted(u.Head, e, one.role)
		}
		if holder, held := p.Policy.Held[e.Token.Fingerprint()]; held && !e.Maintenance {
			p.want(holder.Role)
		}
		if !e.Maintenance {
			p.count(e.Token.Fingerprint(), 1, 0)
		}
		p.parts[e.Key] = one
	}
	return troubled
}

// planReplay plans one request that takes u, or what may go of it, to a name's token.
// files is u with the parts of other names.
func (p *unitPlanner) planReplay(u, files *registry.Unit, role string) []Step {
	put, to := p.selectParts(u), p.Policy.Token(role)
	if put == nil {
		return nil
	}
	var reason string
	for _, e := range put.Entries() {
		reason = cmp.Or(reason, p.tokenTrouble(e))
	}
	if reason == "" {
		return nil
	}

	t := task.Task{Action: task.Move, Key: u.Head.Key, Unit: p.unit.Key}
	state, detail, due := report.StateMoving, reason, false
	switch obstacle, retry := p.obstacle(put, role), p.Retries.Of(t); {
	case to == nil && p.Policy.Coming(role):
		p.setBusy()
	case obstacle != "":
		state, detail = report.StateStranded, reason+", and "+obstacle
	case retry.Stuck():
		state, detail = report.StateStranded, fmt.Sprintf("%s, and its move failed: %v", reason, retry.Err)
		due = p.attempt(t)
	default:
		p.setBusy()
		due = p.attempt(t) && p.hasSettled(files)
	}
	for _, e := range put.Entries() {
		p.parts[e.Key] = part{inScope: true, role: role, state: state, detail: detail, moving: state == report.StateMoving}
	}
	if !due || p.Declared.registering[u.Head.Key] {
		return nil
	}
	was := &registry.Unit{Head: u.Head, Checks: files.Checks}
	if put.Sidecar != nil {
		was.Sidecar = files.Sidecar
	}
	return []Step{{Task: t, Token: *to, Role: role, Put: put, Stored: was, Unties: p.untied(u.Head), Reason: reason}}
}

func (p *unitPlanner) hasSettled(u *registry.Unit) bool {
	var written time.Time
	for _, e := range u.Entries() {
		written = wait.Latest(written, e.Written)
	}
	// A file from the future, after the clock was set back, has settled too.
	return written.After(p.Now.Add(time.Second)) || p.Reached(written.Add(settleFor))
}

func (f *Facts) hasEnded(token secret.Token) bool { return slices.Contains(f.Ended, token) }

// tokenEnding reports whether someone else's token is dead, or about to expire.
func (p *unitPlanner) tokenEnding(e *registry.Entry) bool {
	status := p.Status(e.Token)
	return status.Dead || !status.Expires.IsZero() && p.Reached(status.Expires.Add(-expiringWithin))
}

// tokenTrouble says why an entry should leave its token, or is "".
func (p *unitPlanner) tokenTrouble(e *registry.Entry) string {
	switch holder, held := p.Policy.Held[e.Token.Fingerprint()]; {
	case e.Maintenance || p.Policy.InPlace(e) || p.withdrawn[e.Key]:
		return ""
	case p.Policy.Evicted(e) && !p.Status(e.Token).Dead:
		return "it is evicted from its token"
	case held && !p.Policy.Has(holder.Role):
		return "its token is retiring"
	case held && p.Policy.Token(holder.Role) == nil:
		return "its token is dead or unconfirmed"
	case held:
		return "its token was replaced"
	case p.Status(e.Token).Dead:
		return "its token is dead"
	case p.tokenEnding(e) && !p.withheld[e.Key]:
		return "its token is about to expire"
	}
	return ""
}

// obstacle says why a unit cannot be moved at all, or is "".
func (p *unitPlanner) obstacle(u *registry.Unit, role string) string {
	switch to := p.Policy.Token(role); {
	case to == nil || to.IsZero():
		return p.noToken(role, "move it to")
	case *to == u.Head.Token && p.Policy.Evicted(u.Head):
		return "that is also the " + role + " token; replace it at its source"
	case p.Unguarded:
		return "the data directory is not being followed, so a move could not give way to its owner"
	case !p.Self.ScriptChecks && slices.ContainsFunc(u.Entries(), func(e *registry.Entry) bool { return e.Script }):
		// Not even tried: a refused registration can remove the check.
		return "the agent refuses its script check over HTTP (enable_script_checks)"
	}
	return ""
}
