package plan

import (
	"slices"
	"strings"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/ttl"
	"regkeep/registry"
	"regkeep/registry/nomad"
)

// The owner of a TTL check may send its heartbeats under the token that registered
// it. When that token dies the owner is locked out, and a lapse says nothing of the
// service. A heartbeat that comes after the agent began to refuse the token shows
// that the owner has another.

// heartbeatEvery is the gap between plans while a check waits for a heartbeat,
// which causes no event.
const heartbeatEvery = 3 * time.Second

// unreadableAlias begins the output of an alias check that cannot read its target.
const unreadableAlias = "Failure checking aliased"

// aliasedLapse is in the output of an alias check whose target has lapsed.
const aliasedLapse = "failing: " + ttl.ExpiredOutput

// Heartbeats has the last heartbeat of some TTL checks.
type Heartbeats map[registry.Key]registry.Heartbeat

// HeartbeatsNeeded lists the TTL checks whose token is dead or expires, or whose row is in question.
func HeartbeatsNeeded(facts *Facts, u *node.Unit) (checks []*registry.Entry) {
	for _, e := range u.Files {
		status := facts.Status(e.Token)
		_, differs := u.Differences[e.Key]
		if e.TTL > 0 && (status.Dead || !status.Expires.IsZero() || differs || u.Rows[e.Key] != nil) {
			checks = append(checks, e)
		}
	}
	return checks
}

// hasOtherToken reports whether a heartbeat has come since the agent began to refuse the check's own token.
func (p *unitPlanner) hasOtherToken(check *registry.Entry) bool {
	refused := p.Status(check.Token).Refused
	return !refused.IsZero() && p.heartbeats[check.Key].At.After(refused)
}

// mayBeLockedOut reports whether a TTL check's heartbeats may depend on someone
// else's token, the one that registered it.
func (p *unitPlanner) mayBeLockedOut(check *registry.Entry) bool {
	if check.TTL == 0 || check.Token.IsZero() || p.isHeld(check.Token) || p.hasOtherToken(check) {
		return false
	}
	// Nomad sends heartbeats for as long as a task runs, also if none has come yet.
	return !p.heartbeats[check.Key].At.IsZero() || nomad.AllocationOf(check.ServiceID) != ""
}

// failedByOwner reports whether a TTL check's last heartbeat said critical. A
// lapse after that changes nothing, unless Nomad's task then recovers.
func (p *unitPlanner) failedByOwner(check *registry.Entry) bool {
	row := p.agent.Check(check.ID)
	return row != nil && row.Status == registry.Critical && !lapsed(row) && nomad.AllocationOf(check.ServiceID) == ""
}

// awaitsHeartbeat reports whether a TTL check stays on its token, since its owner may be locked out.
func (p *unitPlanner) awaitsHeartbeat(check *registry.Entry) bool {
	return p.mayBeLockedOut(check) && p.tokenEnding(check) && !p.failedByOwner(check)
}

// followsLockedOut reports whether an alias check, such as a sidecar's, would repeat the lapse of such a check.
func (p *unitPlanner) followsLockedOut(alias *registry.Entry) bool {
	return alias.AliasOf != "" && slices.ContainsFunc(p.unit.Files, func(e *registry.Entry) bool {
		return e.ServiceID == alias.AliasOf && p.awaitsHeartbeat(e) && !p.extended(e)
	})
}

// lapsed reports whether a TTL check is critical because no heartbeat came.
func lapsed(check *registry.Check) bool {
	return check != nil && check.Status == registry.Critical && strings.HasPrefix(check.Output(), ttl.ExpiredOutput)
}

// whyNotPublished says why a check's status at the agent must not be written to the
// catalog, or is "". It then tells of the check's token, not of the service.
func (p *unitPlanner) whyNotPublished(key registry.Key) string {
	e, check := p.files[key], p.agent.Check(key.ID)
	switch {
	case e == nil || check == nil || key.Kind != registry.KindCheck:
	case lapsed(check) && p.mayBeLockedOut(e):
		return "its owner may be locked out, so the lapse is not published"
	case p.followsLockedOut(e) && strings.Contains(check.Output(), aliasedLapse):
		return "it repeats the lapse of a check whose owner may be locked out, which is not published"
	case e.Probe.AliasNode != "" && strings.HasPrefix(check.Output(), unreadableAlias):
		return "it cannot read its target, so its failure is not published"
	}
	return ""
}

// findRefusedHeartbeats reports TTL checks whose heartbeats are refused, or will be.
func (p *unitPlanner) findRefusedHeartbeats(u *registry.Unit) {
	for _, check := range ttl.Checks(u) {
		status, lockedOut := p.Status(check.Token), p.mayBeLockedOut(check)
		if status.Dead && lockedOut {
			p.Reached(p.Now.Add(heartbeatEvery))
			p.decision.AskAgent = append(p.decision.AskAgent, check.Token)
		}
		ofNomad := nomad.AllocationOf(check.ServiceID) != ""
		switch {
		case p.Policy.Exclude.Match(check.ID, check.ServiceID):
		case p.withheld[check.Key] && !status.Dead, p.extended(check) && !lapsed(p.agent.Check(check.ID)):
		case lockedOut && !p.extended(check) && !status.Expires.IsZero() && (ofNomad || p.tokenEnding(check)):
			p.summary.cases = append(p.summary.cases, oneCase{heartbeatsWillEnd, check, status.Expires.UTC().Format(time.RFC3339)})
		case ofNomad && lapsed(p.agent.Check(check.ID)):
			p.summary.cases = append(p.summary.cases, oneCase{kind: heartbeatsStopped, entry: check})
		}
	}
}
