package reconcile

import (
	"fmt"
	"strings"
	"time"

	"regkeep/registry"
	"regkeep/registry/nomad"
)

// A replay restarts every check that it carries, and leaves the others alone. This
// file says which checks a move leaves on their old token, because a restart would
// do harm. Their catalog rows are mended by repairs meanwhile.

// probeMargin is added to a check's interval before its probe counts as started.
const probeMargin = 250 * time.Millisecond

type stayKind int

// From the least serious to the most.
const (
	notStaying stayKind = iota
	// untilRecovered is for a critical check. It gets no traffic whatever becomes
	// of its token, so it does not keep that token alive.
	untilRecovered
	untilProbed
	// untilOwnerActs is for a check that regkeep cannot move. It is stranded.
	untilOwnerActs
)

// stay is why a check is left on its token.
type stay struct {
	kind   stayKind
	reason string
}

// stayOf decides on one check that is not on the current token.
func (pl *planner) stayOf(check *registry.Entry) stay {
	if pl.mayBeLockedOut(check) && pl.tokenEnding(check) && !pl.failedByOwner(check) {
		return stay{untilOwnerActs, fmt.Sprintf("check %q stays on it, since its owner's heartbeats may use that token too, and a lapsed TTL would take a healthy service out; "+
			"it moves at the first heartbeat under another token", check.ID)}
	}
	if check.File == "" {
		return stay{} // the agent runs it under its sidecar's token, so it goes where that goes
	}
	return pl.stayOfProbe(check.ID, check.Probe, pl.records[check.Key].Moved)
}

// stayOfProbe decides from a check's settings, its status, and the time of its last move.
func (pl *planner) stayOfProbe(id string, probe registry.Probe, moved time.Time) stay {
	check := pl.local.agent.Check(id)
	critical := check != nil && check.Status == registry.Critical
	switch {
	case probe.AliasNode != "":
		return stay{untilOwnerActs, fmt.Sprintf("check %q stays on it, since registering a check with AliasNode again stalls the whole agent for up to a minute; "+
			"give that check a token that is not rotated, or use another kind of check", id)}
	case critical && probe.ReapAfter > 0:
		return stay{untilRecovered, fmt.Sprintf("check %q moves when it recovers, since a move would restart deregister_critical_service_after", id)}
	case critical && probe.SuccessBeforePassing > 1:
		return stay{untilRecovered, fmt.Sprintf("check %q moves when it recovers, since a move would bypass success_before_passing", id)}
	case critical && probe.Blocks && timedOut(check.Output()):
		return stay{untilRecovered, fmt.Sprintf("check %q moves when its target answers, since the whole agent would wait for its probe", id)}
	// A time in the future is from before the clock was set back.
	case probe.Interval > 0 && !moved.After(pl.now.Add(time.Second)) && !pl.reached(moved.Add(probe.Interval+probeMargin)):
		return stay{untilProbed, fmt.Sprintf("check %q moves when it has been probed, since each move delays its probe", id)}
	}
	return stay{}
}

// timedOut recognises the errors that Go's HTTP client gives a probe without an answer.
func timedOut(output string) bool {
	return strings.Contains(output, "Client.Timeout") || strings.Contains(output, "deadline exceeded") || strings.Contains(output, "i/o timeout")
}

// mayBeLockedOut reports whether a TTL check's heartbeats may depend on someone
// else's token, the one that registered it.
func (s *snapshot) mayBeLockedOut(check *registry.Entry) bool {
	if check.TTL == 0 || check.Token.IsZero() || s.isHeld(check.Token) {
		return false
	}
	beat, refused := s.heartbeats[check.Key], s.standing[check.Token].refused
	if !refused.IsZero() && beat.After(refused) {
		return false
	}
	// Nomad sends heartbeats for as long as a task runs, also if none has come yet.
	return !beat.IsZero() || nomad.AllocationOf(check.ServiceID) != ""
}

// failedByOwner reports whether a TTL check's last heartbeat said critical. A
// lapse after that changes nothing, unless Nomad's task then recovers.
func (s *snapshot) failedByOwner(check *registry.Entry) bool {
	row := s.local.agent.Check(check.ID)
	return row != nil && row.Status == registry.Critical && !lapsed(row) && nomad.AllocationOf(check.ServiceID) == ""
}

// lapsed reports whether a TTL check is critical because no heartbeat came.
func lapsed(check *registry.Check) bool {
	return check != nil && check.Status == registry.Critical && strings.HasPrefix(check.Output(), "TTL expired")
}

// whyWithheld says why a check's status at the agent must not be written to the
// catalog, or is "". It then tells of the check's token, not of the service.
func (s *snapshot) whyWithheld(key registry.Key) string {
	e, check := s.local.files[key], s.local.agent.Check(key.ID)
	switch {
	case e == nil || check == nil || key.Kind != registry.KindCheck:
	case lapsed(check) && s.mayBeLockedOut(e):
		return "its owner may be locked out, so the lapse is not published"
	case e.Probe.AliasNode != "" && strings.HasPrefix(check.Output(), "Failure checking aliased"):
		return "it cannot read its target, so its failure is not published"
	}
	return ""
}

// planHeartbeats reports TTL checks whose heartbeats are refused, or will be.
func (pl *planner) planHeartbeats() {
	var ending, silent []*registry.Entry
	for _, u := range pl.units {
		for _, check := range ttlChecks(u) {
			ofNomad := nomad.AllocationOf(check.ServiceID) != ""
			switch {
			case pl.rules.Exclude.Match(check.ID, check.ServiceID):
			case pl.mayBeLockedOut(check) && !pl.standing[check.Token].expires.IsZero() && (ofNomad || pl.tokenEnding(check)):
				ending = append(ending, check)
			case ofNomad && lapsed(pl.local.agent.Check(check.ID)):
				silent = append(silent, check)
			}
		}
	}
	if len(ending) > 0 {
		check := ending[0]
		pl.problem(codeHeartbeat, "%s of %q (%d in all) gets its heartbeats under a token that expires at %s; from then on they are refused, and its status is frozen; "+
			"give its owner a token that lasts: for Nomad's workload identities, remove MaxTokenTTL from the auth method and restart the allocation",
			check.Key, check.ServiceID, len(ending), pl.standing[check.Token].expires.UTC().Format(time.RFC3339))
	}
	if len(silent) > 0 {
		check := silent[0]
		pl.problem(codeHeartbeat, "Nomad's heartbeats for %s of %q (%d in all) have stopped; if Nomad runs, its Consul token is dead, so restart it with a live one",
			check.Key, check.ServiceID, len(silent))
	}
}
