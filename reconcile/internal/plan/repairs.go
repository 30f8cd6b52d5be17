package plan

import (
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/tokens/wait"
)

const (
	// driftAfter is how long a difference must last to be more than the agent's
	// own sync under way.
	driftAfter = time.Second
	// suspectAfter is how long it must last before someone else's token is probed for it.
	suspectAfter = 300 * time.Millisecond
	// justWritten is the time after regkeep's own write in which a difference
	// needs no wait: the agent syncs before it answers.
	justWritten = 3 * time.Second
)

// DriftDue returns from when on a reading that shows an entry's difference makes it drift.
func DriftDue(writes task.Writes, u *node.Unit, key registry.Key) time.Time {
	// No write of regkeep's changes a service. The agent lists a change before it has written the
	// file that shows whose token made it.
	changedService := key.Kind == registry.KindService && !u.Differences[key].Missing
	written := writes.Last(key)
	// A later write is the owner's, which the agent may not have published yet.
	writtenSince := slices.ContainsFunc(u.Files, func(e *registry.Entry) bool { return e.Written.After(written) })
	if u.ReadAt.Sub(written) < justWritten && !changedService && !writtenSince {
		return u.Differences[key].Since
	}
	return u.Differences[key].Since.Add(driftAfter)
}

// SuspectDue is DriftDue for asking whether the entry's own token is dead.
func SuspectDue(facts *Facts, u *node.Unit, e *registry.Entry) time.Time {
	due := DriftDue(facts.Writes, u, e.Key)
	if facts.isHeld(e.Token) || facts.Status(e.Token).Dead {
		return due
	}
	return wait.Earliest(due, u.Differences[e.Key].Since.Add(suspectAfter))
}

// drifts reports whether a difference has lasted. For one that is new it asks for a later reading.
func (p *unitPlanner) drifts(key registry.Key) bool {
	if _, differs := p.unit.Differences[key]; !differs {
		return false
	}
	due := DriftDue(p.Writes, p.unit, key)
	if !p.unit.ReadAt.Before(due) {
		return true
	}
	if e := p.files[key]; e != nil && p.unit.ReadAt.Before(SuspectDue(p.Facts, p.unit, e)) {
		due = SuspectDue(p.Facts, p.unit, e)
	}
	p.decision.ReadAt = wait.Earliest(p.decision.ReadAt, due)
	return false
}

// unexplained reports whether the agent should have kept a row right by itself. A
// row that is missing was removed by someone, whatever its token.
func (p *unitPlanner) unexplained(key registry.Key) bool {
	e, difference := p.files[key], p.unit.Differences[key]
	if p.followsSlot(key) { // the slot may be behind, which the agent never shows
		return false
	}
	if difference.OfHealth && !difference.Missing { // a busy agent is slow to publish, and nothing was undone
		return false
	}
	if e == nil || p.partOf(key).detail == "" && p.Policy.InPlace(e) && !p.lastMoved(key).After(difference.Since.Add(-justWritten)) {
		return p.HasFiles || difference.Missing
	}
	return difference.Missing && difference.Since.Sub(e.Written) > justWritten
}

// mayRepair reports whether regkeep answers for the row of key, a part of head.
func (p *unitPlanner) mayRepair(head, key registry.Key) bool {
	switch part := p.partOf(key); {
	case part.state == report.StateExcluded || p.Policy.Exclude.Match(head.ID, key.ID):
		return false
	case p.withdrawn[head], p.refusesRows(key) != nil:
		return false
	case part.inScope, p.Policy.Declared[head] != "" && !p.HasFiles, p.followsSlot(key) && p.files[head] == nil:
		return true
	}
	// Whatever its scope, a row that regkeep deleted must come back with its owner.
	return !p.Writes.Last(key).IsZero() && p.unit.Differences[key].Missing
}

// refusesRows says why an entry's rows may not be written under the token of its name, or returns nil.
// One without a file is repaired only if the settings name it, by a slot or a services directory.
func (p *unitPlanner) refusesRows(key registry.Key) error {
	if e := p.files[key]; e != nil {
		return p.lendForRows(p.written(e), p.roleOf(key))
	}
	return nil
}

func (p *unitPlanner) whyNotRepaired(key registry.Key) string {
	switch e := p.files[key]; {
	case p.partOf(key).state == report.StateExcluded:
		return "-exclude matches it"
	case !p.HasFiles:
		return "it cannot move while Consul's data directory cannot be read"
	case e == nil && (len(p.unit.Files) > 0 || p.unfiledToken(key) != ""):
		return "it has no file in the data directory, so it cannot be moved; unless it is in Consul's configuration, " +
			"delete any *.tmp in the directory checks, which a killed agent leaves, and have its owner register it again"
	case e == nil:
		return "it comes from Consul's configuration and cannot be moved; move its file to -services-dir, or have a token with agent_slots serve it"
	case p.refusesRows(key) != nil:
		return p.whyRefused(p.written(e), p.refusesRows(key))
	case p.withdrawn[registry.ServiceKey(e.ServiceID)]:
		return "its service was written after its token was withdrawn"
	case p.withheld[key]:
		return "its block adopts it only when its token has lived until its expiry"
	case e.Token.IsZero():
		return "it has no token of its own; check the agent's default token"
	default:
		return fmt.Sprintf("it is out of scope; %s would cover it", p.Policy.AdoptionRule(e))
	}
}

// planRepair plans a catalog write if it may be made, and else says why not.
func (p *unitPlanner) planRepair(repair Step) string {
	repair.Role = p.roleOf(repair.Keys[0])
	p.want(repair.Role)
	token := p.Policy.Token(repair.Role)
	if token == nil {
		return "; " + p.noToken(repair.Role, "repair it with")
	}
	repair.Token = *token
	return p.planWrite(repair)
}

// planWrite is planRepair for a step that has its token.
func (p *unitPlanner) planWrite(repair Step) string {
	switch retry := p.Retries.Of(repair.Task); {
	case p.Trouble != "":
		return "; " + p.Trouble
	case p.attempt(repair.Task):
		p.decision.Repairs = append(p.decision.Repairs, repair)
		if retry.Attempts == 0 {
			p.setBusy()
		}
	case retry.Err != nil:
		return "; its repair failed: " + retry.Err.Error()
	}
	return ""
}
