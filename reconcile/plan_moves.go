package reconcile

import (
	"fmt"
	"slices"
	"time"

	"regkeep/registry"
)

// settleFor is how long a unit's files must have been left alone before it is
// moved. One registration writes several of them.
const settleFor = 100 * time.Millisecond

// part is how one stored entry stands.
type part struct {
	inScope bool
	state   State
	detail  string
}

func (pl *planner) planMoves() {
	var routine []step
	for _, u := range pl.units {
		move, ok := pl.planUnit(u)
		switch {
		case !ok:
		case slices.ContainsFunc(u.Entries(), func(e *registry.Entry) bool { return pl.drift[e.Key].reason != "" }):
			pl.moves = append(pl.moves, move) // frozen health goes first
		default:
			routine = append(routine, move)
		}
	}
	pl.moves = append(pl.moves, routine...)
}

// planUnit fills in the unit's parts, and returns its move if one is due.
func (pl *planner) planUnit(u *registry.Unit) (step, bool) {
	entries := u.Entries()
	excluded := slices.ContainsFunc(entries, func(e *registry.Entry) bool { return pl.rules.Exclude.Match(e.ID, e.Owner()) })
	var reason string
	var written time.Time
	for _, e := range entries {
		_, held := pl.held[pl.fingerprint(e.Token)]
		p := part{state: StateOK}
		p.inScope = !excluded && (held || pl.ours[u.Head.Key] || pl.rules.Adopt.Match(e.ID, e.Owner(), u.Head.ID) ||
			e.Maintenance && pl.parts[registry.ServiceKey(e.ServiceID)].inScope)
		if e.Written.After(written) {
			written = e.Written
		}
		trouble := ""
		if !e.Maintenance {
			pl.onToken[pl.fingerprint(e.Token)]++
			trouble = pl.tokenTrouble(e, held)
		}
		switch {
		case excluded:
			p.state, p.detail = StateExcluded, trouble
		case trouble == "":
		case p.inScope:
			reason = trouble
		default:
			p.state, p.detail = StateStranded, fmt.Sprintf("%s, and it is out of scope; -adopt %q would move it", trouble, adoptGlob(u.Head.ID))
		}
		pl.parts[e.Key] = p
	}
	if reason == "" || isTombstone(u) {
		return step{}, false
	}

	t := task{actMove, u.Head.Key}
	state, detail, due := StateMoving, reason, false
	switch obstacle := pl.obstacle(u); {
	case obstacle != "":
		state, detail = StateStranded, reason+", and "+obstacle
	case pl.setbacks[t].stuck():
		state, detail = StateStranded, fmt.Sprintf("%s, and its move failed: %v", reason, pl.setbacks[t].err)
		due = pl.attempt(t)
	default:
		pl.busy = pl.busy || !pl.dryRun
		// A file from the future, after the clock was set back, has settled too.
		due = pl.attempt(t) && (written.After(pl.now.Add(time.Second)) || pl.reached(written.Add(settleFor)))
	}
	for _, e := range entries {
		pl.parts[e.Key] = part{inScope: true, state: state, detail: detail}
	}
	// A declaration that is about to be registered takes the new token along. One
	// that the agent refuses does not, and the running version has to move.
	if register := (task{actRegister, u.Head.Key}); pl.needed[register] && pl.setbacks[register].err == nil {
		due = false
	}
	return step{task: t, unit: u, reason: reason}, due
}

// tokenTrouble says why an entry should leave its token, or is "".
func (pl *planner) tokenTrouble(e *registry.Entry, held bool) string {
	standing := pl.standing[e.Token]
	switch {
	case pl.current != nil && e.Token == *pl.current:
		return ""
	case held && pl.current == nil:
		return "its token is dead or unconfirmed"
	case held:
		return "its token was replaced"
	case standing.dead:
		return "its token is dead"
	case !standing.expires.IsZero() && pl.reached(standing.expires.Add(-expiringWithin)):
		return "its token is about to expire"
	}
	return ""
}

// obstacle says why a unit cannot be moved at all, or is "".
func (pl *planner) obstacle(u *registry.Unit) string {
	switch {
	case pl.current == nil || pl.current.IsZero():
		return "there is no valid registration token to move it to"
	case !pl.self.ScriptChecks && slices.ContainsFunc(u.Entries(), func(e *registry.Entry) bool { return e.Script }):
		// Not even tried: a refused registration can remove the check.
		return "the agent refuses its script check over HTTP (enable_script_checks)"
	}
	return ""
}
