package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
	"regkeep/registry/rights"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// A check is frozen if the agent cannot write its row, and regkeep may neither move nor
// repair it. Its row then gets the worse of the agent's status and the one that froze, and
// nothing else of the agent's view. So a dead instance leaves service and a recovered one
// returns, while an owner whose token was revoked gains nothing.

// frozenAfter is how long a difference must last if the check's token is not known to be
// dead. It may be in Consul's configuration, or have lost its rights.
const frozenAfter = 5 * time.Second

// Writer is a token that may be able to write a service, and its name.
type Writer struct {
	Role  string
	Token secret.Token
}

// Writers lists regkeep's tokens in the order in which they are tried for a service's rows.
func (f *Facts) Writers(service string) (writers []Writer) {
	for _, name := range f.Policy.Names {
		_, of, ofService := rolename.Split(name.Role)
		if name.Current != nil && (!ofService || of == service || registry.SidecarID(of) == service) {
			writers = append(writers, Writer{name.Role, *name.Current})
		}
	}
	if f.Cleanup != nil {
		writers = append(writers, Writer{registry.CleanupRole, *f.Cleanup})
	}
	return writers
}

// MayWrite is false only for a token that is known to lack the right.
func (f *Facts) MayWrite(w Writer, service string) bool {
	lacking, answered := f.Rights.Missing(w.Role, []consul.Right{consul.WriteOn(service)})
	return lacking == "" || !answered
}

// planFrozen plans the write of a frozen check's row. It returns what there is to say of that, or "".
func (p *unitPlanner) planFrozen(head, key registry.Key) string {
	check, row := p.agent.Check(key.ID), p.unit.Rows[key]
	repaired := p.mayRepair(head, key) && p.Policy.Token(p.roleOf(key)) != nil
	if row == nil || repaired || p.partOf(key).moving || p.unit.Differences[key].Twin {
		return ""
	}
	status, doubt := p.believedStatus(check, row)
	next := row.NoBetterThanFrozen(status)
	worsens := registry.Worse(row.Status, next.Status) != row.Status
	switch {
	case worsens && p.isExcluded(head, key):
		return ""
	case next.Status != row.Status && p.isFrozen(key, row):
		return p.planRow(check, row, next)
	case row.Worsened():
		return fmt.Sprintf("regkeep has published check %q as %s, until it recovers", check.ID, row.Status)
	case doubt != "" && registry.Worse(row.Status, check.Status) != row.Status && p.drifts(key):
		return fmt.Sprintf("the failure of check %q is not published, since %s", check.ID, doubt)
	}
	return ""
}

func (p *unitPlanner) isExcluded(head, key registry.Key) bool {
	return p.partOf(key).state == report.StateExcluded || p.Policy.Exclude.Match(head.ID, key.ID) ||
		scope.Protects(p.Policy.Rules, p.unit.Key, p.agent)
}

// isFrozen reports whether the agent has had its time to write the row. If not, it asks for a later reading.
func (p *unitPlanner) isFrozen(key registry.Key, row *registry.Check) bool {
	difference, differs := p.unit.Differences[key]
	if !differs || !p.drifts(key) {
		return !differs
	}
	e := p.files[key]
	dead := e != nil && (p.Status(e.Token).Dead || p.hasEnded(e.Token))
	if due := difference.Since.Add(frozenAfter); !dead && !row.Worsened() && p.unit.ReadAt.Before(due) {
		p.decision.ReadAt = wait.Earliest(p.decision.ReadAt, due)
		return false
	}
	return true
}

// believedStatus returns the check's status as far as that tells of its service. If the
// agent's is in doubt, it says why.
func (p *unitPlanner) believedStatus(check, row *registry.Check) (status, doubt string) {
	e, output := p.files[registry.CheckKey(check.ID)], check.Output()
	mayBeSilent := slices.Contains([]string{"alias", "script", "docker"}, check.Type)
	switch {
	case check.Status == registry.Passing:
	case check.ServiceID == "":
		return row.Status, "a node-level check would take out every service on the node"
	case check.Type == "ttl" || e != nil && e.TTL > 0:
		return p.believedHeartbeat(check, row, e)
	case check.Type == "alias" && !p.believesAlias(check, e):
		return row.Status, "it may only repeat the failure of a check that is in doubt, or be unable to read its target"
	// A check starts as critical when the agent does. Only a script can fail without a word.
	case output == "" && !p.Self.DiscardsCheckOutput && !mayBeSilent:
		return row.Status, "it has not been probed yet"
	}
	return check.Status, ""
}

// believedHeartbeat is believedStatus for a TTL check that is not passing. e is nil if it has no file.
func (p *unitPlanner) believedHeartbeat(check, row *registry.Check, e *registry.Entry) (status, doubt string) {
	const lockedOut = "its owner's heartbeats may have been refused while the service is well"
	beat := p.heartbeats[registry.CheckKey(check.ID)]
	switch saidByOwner := !lapsed(check) && (check.Output() != "" || beat.Status == check.Status); {
	case saidByOwner:
		return check.Status, ""
	case nomad.AllocationOf(check.ServiceID) != "": // Nomad sends heartbeats for as long as a task runs
		return registry.Passing, lockedOut
	case e == nil:
		return row.Status, lockedOut
	case p.hasOtherToken(e):
		return check.Status, ""
	case !beat.At.IsZero() && p.Status(e.Token).Accepted.After(beat.At):
		// Its last word may have come under the dead token, which leaves it no way to say that it has recovered.
		return registry.Passing, lockedOut
	}
	return row.Status, lockedOut
}

// believesAlias reports whether an alias check's failure tells of the service. e is nil if it has no file.
func (p *unitPlanner) believesAlias(check *registry.Check, e *registry.Entry) bool {
	output := check.Output()
	if e != nil && e.Probe.AliasNode != "" || strings.HasPrefix(output, unreadableAlias) {
		return false
	}
	if output != "" && !strings.HasSuffix(output, "failing: ") && !strings.Contains(output, aliasedLapse) {
		return true
	}
	// A sidecar follows its parent as far as that is published.
	proxy := p.agent.Service(check.ServiceID)
	if proxy == nil || proxy.Proxy.DestinationServiceID == "" {
		return false
	}
	return slices.ContainsFunc(p.agent.ChecksOf(proxy.Proxy.DestinationServiceID), func(parent *registry.Check) bool {
		row := p.unit.Rows[registry.CheckKey(parent.ID)]
		return row != nil && row.Status == check.Status
	})
}

// lendForFrozenRow asks whether a row may be made worse. The servers once accepted that very row, so
// its writer had the right to it.
func (p *unitPlanner) lendForFrozenRow(key registry.Key, row *registry.Check, role string) error {
	uses := []consul.Right{consul.WriteOn(row.ServiceName)}
	loan := rights.Loan{Lender: rights.Lender{Name: role, Lasting: true}, Uses: uses}
	if e := p.files[key]; e != nil {
		loan.Party = p.party(p.written(e), role)
	}
	loan.Party.Had = append(loan.Party.Had, loan.Uses...)
	return rights.Check(loan)
}

// planRow plans a write of next in place of row, and says how that stands.
func (p *unitPlanner) planRow(check, row, next *registry.Check) string {
	key := registry.CheckKey(check.ID)
	step := Step{Task: task.Task{Action: task.Repair, Key: key, Unit: p.unit.Key}, Row: next}
	step.Reason = fmt.Sprintf("check %q is frozen: the catalog has it as %s, and should have %s", check.ID, row.Status, next.Status)
	writers := p.Writers(row.ServiceName)
	i := slices.IndexFunc(writers, func(w Writer) bool { return p.MayWrite(w, row.ServiceName) })
	if i < 0 {
		rule := report.WriteRule(row.ServiceName, "")
		if !p.partOf(key).inScope { // else its name's missing token is the problem
			p.summary.cases = append(p.summary.cases, oneCase{noWriter, cmp.Or(p.files[key], &registry.Entry{Key: key}), rule})
		}
		return fmt.Sprintf("check %q cannot be published as %s, since none of regkeep's tokens has %s",
			check.ID, next.Status, rule)
	}
	step.Role, step.Token = writers[i].Role, writers[i].Token
	if err := p.lendForFrozenRow(key, row, step.Role); err != nil {
		return fmt.Sprintf("check %q is not published as %s, since %v", check.ID, next.Status, err)
	}
	return step.Reason + p.planWrite(step)
}
