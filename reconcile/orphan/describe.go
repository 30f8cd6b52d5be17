package orphan

import (
	"fmt"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/intent"
)

// toOrphans turns evidence into orphans, one for each entry. It is pure.
func toOrphans(seen *node.Observation, evidence []Evidence, t *tracker, rules scope.Rules) []*Orphan {
	var orphans []*Orphan
	byKey := map[registry.Key]*Orphan{}
	for _, e := range evidence {
		o := byKey[e.key]
		if o == nil {
			o = describe(seen, e)
			byKey[e.key], orphans = o, append(orphans, o)
		}
		if !t.due(e, seen, rules) {
			continue
		}
		if o.Result == Waiting {
			o.Kind, o.Evidence, o.Result, o.onAbsence = e.kind, e.reason, Planned, e.onAbsence
		} else {
			o.Evidence, o.onAbsence = o.Evidence+"; "+e.reason, o.onAbsence && e.onAbsence
		}
		if returns := t.deletes[e.id()].count; returns >= maxReturns && !e.departed {
			o.Result = CameBack
			o.Detail = fmt.Sprintf("it was removed %d times and keeps coming back; find what registers it, or -exclude it", returns)
		}
	}
	return orphans
}

// Suspects describes each entry against which one reading has evidence. It is for a caller that deletes nothing.
func Suspects(seen *node.Observation, rules scope.Rules) ([]*Orphan, []Unchecked) {
	evidence, unchecked := Find(seen, rules, nil)
	return toOrphans(seen, evidence, &tracker{}, rules), unchecked
}

func describe(seen *node.Observation, e Evidence) *Orphan {
	o := &Orphan{Kind: e.kind, Node: seen.Node, Evidence: e.reason, Result: Waiting, key: e.key, onAbsence: e.onAbsence}
	o.atAgent = seen.Local != nil && seen.Local.Agent.Has(e.key)
	view := seen.Catalog.View
	if o.atAgent && !view.Has(e.key) {
		view = seen.Local.Agent
	}
	var checks []*registry.Check
	switch e.key.Kind {
	case registry.KindService:
		service := view.Service(e.key.ID)
		o.ServiceID, o.Name, o.Row, checks = service.ID, service.Name, service.Raw, view.ChecksOf(service.ID)
	case registry.KindCheck:
		check := view.Check(e.key.ID)
		o.CheckID, o.Name, o.Row, o.checkIDs = check.ID, check.Name, check.Printable(), []string{check.ID}
		o.checks = []*registry.Check{check}
	default:
		o.Name, o.Row, checks = seen.Node, seen.Catalog.Node.Raw, view.Checks
		for _, service := range view.Services {
			o.Services = append(o.Services, service.Raw)
		}
	}
	for _, check := range checks {
		o.Checks, o.checkIDs = append(o.Checks, check.Printable()), append(o.checkIDs, check.ID)
	}
	o.checks = append(o.checks, checks...)
	return o
}

// capDeletes holds back every delete that rests on absence alone if there are too
// many: a Nomad that has lost its state finds no allocation at all. Those still
// in their grace count too, or a large number could pass the limit a few at a time.
// It returns the reason, or "".
func capDeletes(orphans []*Orphan, limit int) string {
	count := 0
	for _, o := range orphans {
		if o.onAbsence {
			count++
		}
	}
	if count <= limit {
		return ""
	}
	reason := ""
	for _, o := range orphans {
		if o.onAbsence && o.Result == Planned {
			reason = fmt.Sprintf("%d deletes rest on absence alone, more than -max-deletes %d, so none of them is made; check the evidence, then raise the limit", count, limit)
			o.Result, o.Detail = Capped, reason
		}
	}
	return reason
}

// record returns all that removing an orphan removes. local is nil for another node.
func record(o *Orphan, local *node.Local, marksSidecars bool) intent.Deleted {
	d := intent.Deleted{
		Time: time.Now(), Kind: string(o.Kind), Node: o.Node, ServiceID: o.ServiceID, CheckID: o.CheckID, Name: o.Name, Evidence: o.Evidence,
		Row: o.Row, Services: o.Services,
	}
	for _, check := range o.checks { // with their headers
		if o.key.Kind == registry.KindCheck {
			d.Row = check.Raw
		} else {
			d.Checks = append(d.Checks, check.Raw)
		}
	}
	if local != nil {
		d.Files = intent.FilesOf(o.key, local.Files, marksSidecars)
		d.AddSidecarChecks(local.Agent)
	}
	return d
}
