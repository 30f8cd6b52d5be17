package plan

import (
	"cmp"
	"slices"

	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// planEntries describes each service and node-level check, and plans the repair
// of those whose rows are wrong.
func (p *unitPlanner) planEntries() {
	for _, service := range p.agent.Services {
		keys := []registry.Key{registry.ServiceKey(service.ID)}
		for _, check := range p.agent.ChecksOf(service.ID) {
			keys = append(keys, registry.CheckKey(check.ID))
		}
		p.planEntry(service.Name, keys)
	}
	for _, check := range p.agent.ChecksOf("") {
		p.planEntry(check.Name, []registry.Key{registry.CheckKey(check.ID)})
	}
	for _, e := range p.unit.Files { // hidden from the token, or in a reload
		if !p.agent.Has(e.Key) && (e.Kind == registry.KindService || e.ServiceID == "") {
			p.planEntry(e.Name, []registry.Key{e.Key})
		}
	}
}

// partOf also has what the node's plan found out about a declared entry.
func (p *unitPlanner) partOf(key registry.Key) part {
	return cmp.Or(p.parts[key], p.Declared.parts[key])
}

func (p *unitPlanner) roleOf(key registry.Key) string {
	if role := p.partOf(key).role; role != "" {
		return role
	}
	return p.Policy.RoleOf(key, p.files[key])
}

// followsSlot reports whether an entry comes from Consul's configuration, and one of
// regkeep's tokens is in the slot that serves those.
func (p *unitPlanner) followsSlot(key registry.Key) bool {
	return p.Policy.Configured != "" && p.HasFiles && p.files[key] == nil
}

// unfiledToken returns the token that the log has an entry on, if its file does not show that: the
// file is gone, cannot be read, or is not what the agent runs. For any other entry it is "".
func (p *unitPlanner) unfiledToken(key registry.Key) secret.Fingerprint {
	record, _ := p.Record(key)
	if e := p.files[key]; !p.HasFiles || e != nil && e.Token.Fingerprint() == record.Token {
		return ""
	}
	return record.Token
}

func (p *unitPlanner) describe(name string, head registry.Key) report.EntryStatus {
	status := report.EntryStatus{Key: head, Name: name, Origin: report.OriginConfig, State: report.StateOK, InScope: p.mayRepair(head, head)}
	switch e := p.files[head]; {
	case e != nil:
		status.Origin, status.Token = originOfStored(status.InScope), e.Token.Fingerprint()
		status.Proxy = e.Proxy.Kind != ""
	case !p.HasFiles:
		status.Origin, status.Token = report.OriginUnknown, p.Declared.applied[head].Token
	case p.unfiledToken(head) != "":
		status.Origin, status.Token = report.OriginUnknown, p.unfiledToken(head)
	}
	if p.Policy.Declared[head] != "" {
		status.Origin = report.OriginDeclared
	}
	if status.InScope || p.withheld[head] {
		status.Role = p.roleOf(head)
	}
	if p.Policy.Exclude.Match(head.ID) {
		status.State = report.StateExcluded
	}
	return status
}

func originOfStored(inScope bool) string {
	if inScope {
		return report.OriginAdopted
	}
	return report.OriginAPI
}

func worsen(status *report.EntryStatus, state report.State, detail string) {
	order := report.States()
	if slices.Index(order, state) > slices.Index(order, status.State) || state == status.State && status.Detail == "" {
		status.State, status.Detail = state, detail
	}
}

// planEntry takes an entry's key, then those of its checks.
func (p *unitPlanner) planEntry(name string, keys []registry.Key) {
	head := keys[0]
	status := p.describe(name, head)
	repair := Step{Task: task.Task{Action: task.Repair, Key: head, Unit: p.unit.Key}}
	for _, key := range keys {
		part := p.partOf(key)
		worsen(&status, part.state, part.detail)
		status.Withdrawn = status.Withdrawn || p.withdrawn[key]
		if token := p.unfiledToken(key); token != "" {
			p.count(token, 1, 0)
		}
		if !p.drifts(key) {
			continue
		}
		status.Drift = true
		difference, unpublished := p.unit.Differences[key], p.whyNotPublished(key)
		switch {
		case part.moving && !p.DryRun: // the move may mend it
		case difference.Twin:
			worsen(&status, report.StateDrift, difference.Reason)
		// A service that is written back without its failing check would count as passing.
		case unpublished != "" && (head.Kind == registry.KindCheck || !p.unit.Differences[head].Missing):
			worsen(&status, report.StateDrift, difference.Reason+"; "+unpublished)
		case !p.mayRepair(head, key):
			worsen(&status, report.StateDrift, difference.Reason+"; "+p.whyNotRepaired(key))
		default:
			repair.Keys, repair.Reason = append(repair.Keys, key), cmp.Or(repair.Reason, difference.Reason)
			repair.Fought = repair.Fought || p.unexplained(key)
		}
	}
	if len(repair.Keys) > 0 {
		worsen(&status, report.StateDrift, repair.Reason+p.planRepair(repair))
	}
	for _, key := range keys {
		switch note := p.planFrozen(head, key); {
		case note == "":
		case status.State == report.StateDrift || status.State == report.StateStranded:
			status.Detail = note + "; " + status.Detail // which ends with the next step
		default:
			worsen(&status, report.StateDrift, note)
		}
	}
	p.summary.Entries = append(p.summary.Entries, status)
}

// WithoutToken describes the entries from their files alone, while no token can read the
// agent. Those on regkeep's tokens or on dead ones are stranded; nothing is known of the others.
func WithoutToken(facts *Facts, files registry.Set, applied map[registry.Key]intent.Applied) (entries []report.EntryStatus) {
	for key, e := range files {
		if e.ServiceID != "" || e.Maintenance || facts.Policy.InPlace(e) || !facts.isHeld(e.Token) && !facts.Status(e.Token).Dead {
			continue
		}
		assignment := facts.Policy.Assign(&registry.Unit{Head: e})
		status := report.EntryStatus{
			Key: key, Name: e.Name, Origin: originOfStored(assignment.Whole), State: report.StateStranded, Token: e.Token.Fingerprint(), InScope: assignment.Whole,
			Detail: "its token is dead or unconfirmed, and " + facts.noToken(assignment.Role, "move it to"),
		}
		if assignment.Whole {
			status.Role = assignment.Role
		}
		if _, declared := applied[key]; declared {
			status.Origin = report.OriginDeclared
		}
		if assignment.Excluded {
			status.State = report.StateExcluded
		}
		entries = append(entries, status)
	}
	return entries
}
