package plan

import (
	"bytes"
	"fmt"
	"strings"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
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
	// untilRead is for a service whose file may be newer than the reading of the agent. It keeps its token alive.
	untilRead
	// untilOwnerActs is for a check that regkeep cannot move. It is stranded.
	untilOwnerActs
)

// stay is why a check is left on its token.
type stay struct {
	kind   stayKind
	reason string
}

// mismatch is the stay of an entry whose file is not what the agent holds. Its token stays alive.
func (p *unitPlanner) mismatch(e *registry.Entry) stay {
	record, _ := p.Record(e.Key)
	if !record.Leftover.IsZero() && p.Reached(record.Leftover.Add(node.MismatchLasts)) {
		return stay{untilOwnerActs, fmt.Sprintf("%s is not registered; remove its file %ss/%s from Consul's data directory", e.Key, e.Kind, e.File)}
	}
	if bytes.Equal(record.Definition, e.Definition) { // the log takes in only what the agent runs
		return stay{}
	}
	other := node.FileOtherwise(p.agent.Service(e.ID), e)
	switch {
	case other == "":
		return stay{}
	case p.unit.ReadAt.Sub(e.Written).Abs() < driftAfter:
		p.setBusy()
		p.decision.ReadAt = wait.Earliest(p.decision.ReadAt, e.Written.Add(driftAfter))
		return stay{untilRead, fmt.Sprintf("the file of %s has only just changed", e.Key)}
	}
	return stay{untilOwnerActs, fmt.Sprintf("the file of %s has %s than the agent runs it with; have its owner register it again", e.Key, other)}
}

// stayOf decides on one check that is not on the current token.
func (p *unitPlanner) stayOf(check *registry.Entry) stay {
	if why := p.mismatch(check); why.kind != notStaying {
		return why
	}
	if why := p.refusal(check); why.kind != notStaying && check.Probe.AliasNode == "" { // that kind stays in any case
		return why
	}
	if p.awaitsHeartbeat(check) {
		if p.extended(check) && !lapsed(p.agent.Check(check.ID)) {
			return stay{untilProbed, fmt.Sprintf("check %q moves at its first heartbeat through the gateway", check.ID)}
		}
		return stay{untilOwnerActs, fmt.Sprintf("check %q stays on it, since its owner's heartbeats may use that token too, and a lapsed TTL would take a healthy service out; "+
			"it moves at the first heartbeat under another token", check.ID)}
	}
	if p.followsLockedOut(check) {
		return stay{untilOwnerActs, fmt.Sprintf(
			"check %q stays on it, since it follows a check whose owner may be locked out", check.ID)}
	}
	if p.Unrecorded != nil && check.TTL > 0 && p.Unrecorded(check) {
		p.Reached(p.Now.Add(heartbeatEvery))
		return stay{untilOwnerActs, fmt.Sprintf(
			"check %q stays on it for a TTL, since its heartbeats leave no record in the agent's "+
				"data directory and each move restarts its timer; is that disk full or read-only?", check.ID)}
	}
	if check.File == "" {
		return stay{} // the agent runs it under its sidecar's token, so it goes where that goes
	}
	return p.stayOfProbe(check.ID, check.Probe, p.lastMoved(check.Key))
}

// stayOfProbe decides from a check's settings, its status, and the time of its last move.
func (p *planner) stayOfProbe(id string, probe registry.Probe, moved time.Time) stay {
	check := p.agent.Check(id)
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
	case probe.Interval > 0 && !moved.After(p.Now.Add(time.Second)) && !p.Reached(moved.Add(probe.Interval+probeMargin)):
		return stay{untilProbed, fmt.Sprintf("check %q moves when it has been probed, since each move delays its probe", id)}
	}
	return stay{}
}

// timedOut recognises the errors that Go's HTTP client gives a probe without an answer.
func timedOut(output string) bool {
	return strings.Contains(output, "Client.Timeout") || strings.Contains(output, "deadline exceeded") || strings.Contains(output, "i/o timeout")
}

// leaveKey records that an entry stays on a token for now.
func (p *planner) leaveKey(key registry.Key, token secret.Fingerprint, trouble string, why stay) {
	left := part{inScope: true, role: p.parts[key].role, detail: trouble + ", and " + why.reason}
	switch why.kind {
	case untilRecovered:
		left.state = report.StateOK
		p.count(token, -1, 0)
	case untilProbed:
		left.state = report.StateMoving
		p.count(token, 0, 1)
	case untilRead:
		left.state = report.StateMoving
	default:
		left.state = report.StateStranded
	}
	p.parts[key] = left
}
