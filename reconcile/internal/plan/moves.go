package plan

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile/internal/report"
	"regkeep/reconcile/internal/scope"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/tokens/secret"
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
// no reason to leave that, only single checks move.
func (p *unitPlanner) planMoves(u *registry.Unit) []Step {
	assignment, head := p.Policy.Assign(u), u.Head
	switch troubled := p.describeParts(u, assignment); {
	case !troubled || head.Kind == registry.KindService && head.Name == registry.TombstoneName:
		return nil
	case assignment.Own || assignment.Whole && p.tokenTrouble(head) != "":
		return p.planReplay(u, assignment.Token)
	}

	var moves []Step
	headIsDead := p.Status(head.Token).Dead
	for _, e := range u.Entries() {
		trouble := p.tokenTrouble(e)
		switch {
		case trouble == "" || !assignment.Covers(e.Key):
		case e.Kind == registry.KindCheck && e.ServiceID == head.ID && !headIsDead:
			moves = append(moves, p.planReplay(&registry.Unit{Head: e}, assignment.Token)...)
		default:
			// If the service's token was revoked, that may be meant to cut it off, so nothing is repaired.
			p.parts[e.Key] = part{inScope: !headIsDead, state: report.StateStranded, detail: fmt.Sprintf(
				"%s: %s, and it cannot move without service %q, which is on someone else's token; have its owner register it again", e.Key, trouble, head.ID)}
		}
	}
	return moves
}

// describeParts counts the unit's entries on their tokens, and reports whether any
// that is in scope should leave its token.
func (p *unitPlanner) describeParts(u *registry.Unit, assignment scope.Assignment) (troubled bool) {
	for _, e := range u.Entries() {
		one := part{state: report.StateOK, inScope: assignment.Covers(e.Key)}
		switch trouble := p.tokenTrouble(e); {
		case assignment.Excluded:
			one.state, one.detail = report.StateExcluded, trouble
		case trouble == "":
		case one.inScope:
			troubled = true
		default:
			one.state, one.detail = report.StateStranded, fmt.Sprintf("%s, and it is out of scope; -adopt %q would move it", trouble, scope.AdoptGlob(u.Head))
		}
		if !e.Maintenance {
			p.count(e.Token.Fingerprint(), 1, 0)
		}
		p.parts[e.Key] = one
	}
	return troubled
}

// planReplay plans one request that takes a unit, or what may go of it, to a token.
func (p *unitPlanner) planReplay(u *registry.Unit, to *secret.Token) []Step {
	put := p.selectParts(u)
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
	switch obstacle, retry := p.obstacle(put, to), p.Retries.Of(t); {
	case obstacle != "":
		state, detail = report.StateStranded, reason+", and "+obstacle
	case retry.Stuck():
		state, detail = report.StateStranded, fmt.Sprintf("%s, and its move failed: %v", reason, retry.Err)
		due = p.attempt(t)
	default:
		p.setBusy()
		due = p.attempt(t) && p.hasSettled(u)
	}
	for _, e := range put.Entries() {
		p.parts[e.Key] = part{inScope: true, state: state, detail: detail, moving: state == report.StateMoving}
	}
	if !due || p.Declared.registering[u.Head.Key] {
		return nil
	}
	stored := &registry.Unit{Head: u.Head, Checks: u.Checks}
	if put.Sidecar != nil {
		stored.Sidecar = u.Sidecar
	}
	return []Step{{Task: t, Token: *to, Put: put, Stored: stored, Reason: reason}}
}

func (p *unitPlanner) hasSettled(u *registry.Unit) bool {
	var written time.Time
	for _, e := range u.Entries() {
		written = task.Later(written, e.Written)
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
	switch held := p.isHeld(e.Token); {
	case e.Maintenance || p.Policy.InPlace(e):
		return ""
	case held && p.Policy.TokenFor(e.Key) == nil:
		return "its token is dead or unconfirmed"
	case held:
		return "its token was replaced"
	case p.Status(e.Token).Dead:
		return "its token is dead"
	case p.tokenEnding(e):
		return "its token is about to expire"
	}
	return ""
}

// obstacle says why a unit cannot be moved at all, or is "".
func (p *unitPlanner) obstacle(u *registry.Unit, to *secret.Token) string {
	switch {
	case to == nil || to.IsZero():
		return "there is no valid registration token to move it to"
	case p.Unguarded:
		return "the data directory is not being followed, so a move could not give way to its owner"
	case !p.Self.ScriptChecks && slices.ContainsFunc(u.Entries(), func(e *registry.Entry) bool { return e.Script }):
		// Not even tried: a refused registration can remove the check.
		return "the agent refuses its script check over HTTP (enable_script_checks)"
	}
	return ""
}
