package reconcile

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// settleFor is how long a unit's files must have been left alone before it is
// moved. One registration writes several of them.
const settleFor = 100 * time.Millisecond

// part is how one stored entry stands.
type part struct {
	inScope bool
	state   State
	detail  string
	moving  bool // its move is planned, and may mend its drift
}

func (pl *planner) planMoves() {
	var routine []step
	for _, u := range pl.units {
		for _, move := range pl.planUnit(u) {
			if slices.ContainsFunc(move.unit.Entries(), func(e *registry.Entry) bool { return pl.drift[e.Key].reason != "" }) {
				pl.moves = append(pl.moves, move) // frozen health goes first
			} else {
				routine = append(routine, move)
			}
		}
	}
	pl.moves = append(pl.moves, routine...)
}

// planUnit fills in the unit's parts, and returns its moves that are due.
//
// The service decides for its unit. While it is on someone else's token and has
// no reason to leave that, only single checks move.
func (pl *planner) planUnit(u *registry.Unit) []step {
	entries, head := u.Entries(), u.Head
	excluded := slices.ContainsFunc(entries, func(e *registry.Entry) bool { return pl.rules.Exclude.Match(e.ID, e.Owner()) })
	headInScope := pl.isHeld(head.Token) || pl.ours[head.Key] || pl.rules.Adopt.Match(head.ID, head.Owner())
	troubled := false
	for _, e := range entries {
		p := part{state: StateOK}
		p.inScope = !excluded && (headInScope || pl.isHeld(e.Token) || pl.rules.Adopt.Match(e.ID, e.Owner()))
		trouble := pl.tokenTrouble(e)
		switch {
		case excluded:
			p.state, p.detail = StateExcluded, trouble
		case trouble == "":
		case p.inScope:
			troubled = true
		default:
			p.state, p.detail = StateStranded, fmt.Sprintf("%s, and it is out of scope; -adopt %q would move it", trouble, adoptGlob(head.ID))
		}
		if !e.Maintenance {
			pl.onToken[pl.fingerprint(e.Token)]++
		}
		pl.parts[e.Key] = p
	}
	switch {
	case !troubled || isTombstone(u):
		return nil
	case headInScope && (pl.tokenTrouble(head) != "" || pl.isHeld(head.Token) || pl.ours[head.Key]):
		return pl.planReplay(u)
	}

	var moves []step
	for _, e := range entries {
		trouble := pl.tokenTrouble(e)
		switch {
		case trouble == "" || !pl.parts[e.Key].inScope:
		case e.Kind == registry.KindCheck && e.ServiceID == head.ID && !pl.standing[head.Token].dead:
			moves = append(moves, pl.planReplay(&registry.Unit{Head: e})...)
		default:
			pl.mark(e, StateStranded, fmt.Sprintf("%s: %s, and it cannot move without service %q, which is on someone else's token; have its owner register it again", e.Key, trouble, head.ID))
			if pl.standing[head.Token].dead { // that revocation may be meant to cut the service off
				pl.parts[e.Key] = part{state: StateStranded, detail: pl.parts[e.Key].detail}
			}
		}
	}
	return moves
}

func (pl *planner) mark(e *registry.Entry, state State, detail string) {
	pl.parts[e.Key] = part{inScope: true, state: state, detail: detail, moving: state == StateMoving}
}

// leave records that an entry stays on its token for now.
func (pl *planner) leave(e *registry.Entry, why stay) {
	if trouble := pl.tokenTrouble(e); trouble != "" {
		pl.leaveKey(e.Key, pl.fingerprint(e.Token), trouble, why)
	}
}

func (pl *planner) leaveKey(key registry.Key, fingerprint secret.Fingerprint, trouble string, why stay) {
	p := part{inScope: true, detail: trouble + ", and " + why.reason}
	switch why.kind {
	case untilRecovered:
		p.state = StateOK
		pl.onToken[fingerprint]--
	case untilProbed:
		p.state = StateMoving
		pl.waiting[fingerprint]++
	default:
		p.state = StateStranded
	}
	pl.parts[key] = p
}

// splitChecks returns the checks that a replay of u's head would carry, those that
// it would leave, and the most serious reason for that. A check that is on the
// current token is in neither list.
func (pl *planner) splitChecks(u *registry.Unit) (along []*registry.Entry, left map[*registry.Entry]stay, worst stay) {
	left = map[*registry.Entry]stay{}
	for _, check := range u.Checks {
		if check.Maintenance || pl.isCurrent(check) && check.File != "" {
			continue
		}
		why := pl.stayOf(check)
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
func (pl *planner) missingReads(e *registry.Entry) stay {
	if e.Proxy.Kind == "connect-proxy" && len(e.Proxy.Upstreams) == 0 && pl.standing[e.Token].dead {
		return stay{} // it has no upstream to lose, and needs a token to renew its certificate
	}
	if reason, _ := pl.rights.missing(readsOf(e, pl.self)); reason != "" && pl.current != nil {
		return stay{untilOwnerActs, fmt.Sprintf("%s stays on it, since it reads the catalog with its token and %s", e.Key, reason)}
	}
	return stay{}
}

// leaveAll records that a whole unit stays. Its checks keep their own reasons.
func (pl *planner) leaveAll(u *registry.Unit, why stay, left map[*registry.Entry]stay) {
	for _, e := range u.Movable() {
		pl.leave(e, cmp.Or(left[e], why))
	}
}

// selectSidecar returns what a replay carries of a nested sidecar, or nil.
func (pl *planner) selectSidecar(u *registry.Unit) *registry.Unit {
	if u == nil {
		return nil
	}
	if why := pl.missingReads(u.Head); why.kind != notStaying {
		pl.leaveAll(u, why, nil)
		return nil
	}
	along, left, worst := pl.splitChecks(u)
	if len(along) == 0 && !pl.isCurrent(u.Head) {
		// Sent without a check, it would get the default ones. And it cannot wait:
		// a proxy's configuration stops with its token.
		along = slices.DeleteFunc(u.Movable()[1:], func(check *registry.Entry) bool {
			return left[check].kind == untilOwnerActs || check.Probe.AliasNode != ""
		})
		along = along[:min(len(along), 1)]
	}
	if len(along) == 0 {
		pl.leaveAll(u, cmp.Or(worst, stay{untilOwnerActs, "its sidecar has no check that may be registered again"}), left)
		return nil
	}
	for check, why := range left {
		if !slices.Contains(along, check) {
			pl.leave(check, why)
		}
	}
	return &registry.Unit{Head: u.Head, Checks: along}
}

// selectParts returns what a replay of a unit carries, or nil if all of it stays.
func (pl *planner) selectParts(u *registry.Unit) *registry.Unit {
	if u.Head.Kind == registry.KindCheck {
		if why := pl.stayOf(u.Head); why.kind != notStaying {
			pl.leave(u.Head, why)
			return nil
		}
		return u
	}
	if why := pl.missingReads(u.Head); why.kind != notStaying {
		pl.leaveAll(u, why, nil)
		return nil
	}
	along, left, worst := pl.splitChecks(u)
	for check, why := range left {
		pl.leave(check, why)
	}
	put := &registry.Unit{Head: u.Head, Checks: along, Sidecar: pl.selectSidecar(u.Sidecar)}
	// A service that is sent without a check, just as its owner deregisters it, is
	// revived as passing. So it waits for its checks, unless a proxy needs the token.
	checksWait := slices.ContainsFunc(u.Checks, func(check *registry.Entry) bool {
		return left[check].kind != notStaying && pl.tokenTrouble(check) != ""
	})
	if len(along) == 0 && checksWait && put.Sidecar == nil && !u.Head.Mesh {
		pl.leave(u.Head, worst)
		return nil
	}
	return put
}

// planReplay plans one request that takes a unit, or what may go of it, to the current token.
func (pl *planner) planReplay(u *registry.Unit) []step {
	put := pl.selectParts(u)
	if put == nil {
		return nil
	}
	var reason string
	for _, e := range put.Entries() {
		reason = cmp.Or(reason, pl.tokenTrouble(e))
	}
	if reason == "" {
		return nil
	}
	var written time.Time
	for _, e := range u.Entries() {
		written = later(written, e.Written)
	}

	t := task{actMove, u.Head.Key}
	state, detail, due := StateMoving, reason, false
	switch obstacle := pl.obstacle(put); {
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
	for _, e := range put.Entries() {
		pl.mark(e, state, detail)
	}
	// A declaration that is about to be registered takes the new token along. One
	// that the agent refuses does not, and the running version has to move.
	register := task{actRegister, u.Head.Key}
	if !due || pl.needed[register] && pl.setbacks[register].err == nil {
		return nil
	}
	stored := &registry.Unit{Head: u.Head, Checks: u.Checks}
	if put.Sidecar != nil {
		stored.Sidecar = u.Sidecar
	}
	return []step{{task: t, unit: put, stored: stored, reason: reason}}
}

func (s *snapshot) isHeld(token secret.Token) bool {
	_, held := s.held[s.fingerprint(token)]
	return held
}

func (s *snapshot) isCurrent(e *registry.Entry) bool {
	return s.current != nil && e.Token == *s.current
}

// tokenEnding reports whether someone else's token is dead, or about to expire.
func (pl *planner) tokenEnding(e *registry.Entry) bool {
	standing := pl.standing[e.Token]
	return standing.dead || !standing.expires.IsZero() && pl.reached(standing.expires.Add(-expiringWithin))
}

// tokenTrouble says why an entry should leave its token, or is "".
func (pl *planner) tokenTrouble(e *registry.Entry) string {
	switch held := pl.isHeld(e.Token); {
	case e.Maintenance || pl.isCurrent(e):
		return ""
	case held && pl.current == nil:
		return "its token is dead or unconfirmed"
	case held:
		return "its token was replaced"
	case pl.standing[e.Token].dead:
		return "its token is dead"
	case pl.tokenEnding(e):
		return "its token is about to expire"
	}
	return ""
}

// obstacle says why a unit cannot be moved at all, or is "".
func (pl *planner) obstacle(u *registry.Unit) string {
	switch {
	case pl.current == nil || pl.current.IsZero():
		return "there is no valid registration token to move it to"
	case pl.unguarded:
		return "the data directory is not being followed, so a move could not give way to its owner"
	case !pl.self.ScriptChecks && slices.ContainsFunc(u.Entries(), func(e *registry.Entry) bool { return e.Script }):
		// Not even tried: a refused registration can remove the check.
		return "the agent refuses its script check over HTTP (enable_script_checks)"
	}
	return ""
}
