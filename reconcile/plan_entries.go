package reconcile

import (
	"cmp"
	"fmt"
	"slices"

	"regkeep/registry"
	"regkeep/registry/nomad"
)

// planEntries describes each service and node-level check, and plans the repair
// of those whose rows are wrong.
func (pl *planner) planEntries() {
	agent := pl.local.agent
	for _, service := range agent.Services {
		keys := []registry.Key{registry.ServiceKey(service.ID)}
		for _, check := range agent.ChecksOf(service.ID) {
			keys = append(keys, registry.CheckKey(check.ID))
		}
		pl.planEntry(service.Name, keys)
	}
	for _, check := range agent.ChecksOf("") {
		pl.planEntry(check.Name, []registry.Key{registry.CheckKey(check.ID)})
	}
	for key, e := range pl.local.files { // hidden from the token, or in a reload
		if !agent.Has(key) && (key.Kind == registry.KindService || e.ServiceID == "") {
			pl.planEntry(e.Name, []registry.Key{key})
		}
	}
	slices.SortFunc(pl.entries, func(a, b EntryStatus) int { return a.Compare(b.Key) })
}

// planEntry takes an entry's key, then those of its checks.
func (pl *planner) planEntry(name string, keys []registry.Key) {
	head := keys[0]
	status := EntryStatus{Key: head, Name: name, Origin: OriginConfig, State: StateOK, InScope: pl.mayRepair(head, head)}
	switch e := pl.local.files[head]; {
	case e != nil:
		status.Origin, status.Token = OriginAdopted, pl.fingerprint(e.Token)
	case pl.local.files == nil:
		status.Origin, status.Token = OriginUnknown, pl.applied[head].Token
	}
	if pl.ours[head] {
		status.Origin = OriginDeclared
	}
	worsen := func(state State, detail string) {
		if slices.Index(States(), state) > slices.Index(States(), status.State) || state == status.State && status.Detail == "" {
			status.State, status.Detail = state, detail
		}
	}
	if pl.rules.Exclude.Match(head.ID) {
		worsen(StateExcluded, "")
	}

	repair := step{task: task{actRepair, head}}
	for _, key := range keys {
		part := pl.parts[key]
		worsen(part.state, part.detail)
		d, differs := pl.drift[key]
		if !differs || !pl.reached(pl.driftDue(key)) {
			continue
		}
		status.Drift = true
		if part.moving && !pl.dryRun {
			continue // the move may mend it
		}
		if d.twin {
			worsen(StateDrift, d.reason)
			continue
		}
		// A service that is written back without its failing check would count as passing.
		if why := pl.whyWithheld(key); why != "" && (head.Kind == registry.KindCheck || pl.catalog.Has(head)) {
			worsen(StateDrift, d.reason+"; "+why)
			continue
		}
		if !pl.mayRepair(head, key) {
			worsen(StateDrift, d.reason+"; "+pl.whyNotRepaired(key, part))
			continue
		}
		repair.keys, repair.reason = append(repair.keys, key), cmp.Or(repair.reason, d.reason)
		repair.fought = repair.fought || pl.unexplained(key, d)
	}
	if len(repair.keys) > 0 {
		worsen(StateDrift, repair.reason+pl.planRepair(repair))
	}
	pl.entries = append(pl.entries, status)
}

// unexplained reports whether the agent should have kept a row right by itself. A
// row that is missing was removed by someone, whatever its token.
func (pl *planner) unexplained(key registry.Key, d drift) bool {
	e := pl.local.files[key]
	if e == nil || pl.parts[key].detail == "" && pl.isCurrent(e) && !pl.records[key].Moved.After(d.since.Add(-justWritten)) {
		return pl.local.files != nil || !pl.catalog.Has(key)
	}
	return !pl.catalog.Has(key) && d.since.Sub(e.Written) > justWritten
}

// mayRepair reports whether regkeep answers for the row of key, a part of head.
func (pl *planner) mayRepair(head, key registry.Key) bool {
	if part := pl.parts[key]; part.state == StateExcluded || pl.rules.Exclude.Match(head.ID, key.ID) {
		return false
	} else if part.inScope {
		return true
	}
	// Whatever its scope, a row that regkeep deleted must come back with its owner.
	_, deleted := pl.touched[key.Folded()]
	return pl.ours[head] && pl.local.files == nil || deleted && pl.catalog != nil && !pl.catalog.Has(key)
}

func (pl *planner) whyNotRepaired(key registry.Key, part part) string {
	switch e := pl.local.files[key]; {
	case part.state == StateExcluded:
		return "-exclude matches it"
	case pl.local.files == nil:
		return "give -consul-data-dir to have it moved"
	case e == nil:
		return "it comes from Consul's configuration and cannot be moved; move its file to -services-dir, or give the agent a live token for it"
	case e.Token.IsZero():
		return "it has no token of its own; check the agent's default token"
	default:
		return fmt.Sprintf("it is out of scope; -adopt %q would cover it", adoptGlob(cmp.Or(e.Owner(), e.ID)))
	}
}

// adoptGlob is what to suggest for an ID. Nomad's change with every allocation.
func adoptGlob(id string) string {
	if nomad.Owns(id) {
		return "_nomad-*"
	}
	return id
}

// planRepair plans a catalog write if it may be made, and else says why not.
func (pl *planner) planRepair(repair step) string {
	switch b := pl.setbacks[repair.task]; {
	case pl.current == nil:
		return "; there is no valid registration token to repair it with"
	case pl.nodeTrouble() != "":
		return "; " + pl.nodeTrouble()
	case pl.attempt(repair.task):
		pl.repairs = append(pl.repairs, repair)
		pl.busy = pl.busy || b.attempts == 0 && !pl.dryRun
	case b.err != nil:
		return "; its repair failed: " + b.err.Error()
	}
	return ""
}
