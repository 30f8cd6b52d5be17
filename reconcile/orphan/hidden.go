package orphan

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// sight is how much of a node the reading token was shown, or why that is not known.
// The zero value is the worst case: some of it is hidden.
type sight struct {
	level consul.Sight
	// otherNamespaces is set if a node that is to be deleted has services that the reading did not cover.
	otherNamespaces bool
	err             error
}

// needsWholeList reports whether a row that is hidden from the token could make a delete wrong.
//
// A delete that rests on absence needs the whole list. The hidden rows may be those that pass
// -max-deletes, or the client of another Nomad cluster, and a node takes them all along.
// So does the delete of a service whose sidecar is not listed and may be excluded.
func needsWholeList(seen *node.Observation, rules scope.Rules, e Evidence) bool {
	return e.onAbsence || mayHaveExcludedSidecar(seen, rules, e.key)
}

func mayHaveExcludedSidecar(seen *node.Observation, rules scope.Rules, key registry.Key) bool {
	if len(rules.Exclude) == 0 || key.Kind != registry.KindService {
		return false
	}
	sidecar := registry.ServiceKey(registry.SidecarID(key.ID))
	if slices.ContainsFunc(seen.Views(), func(view *registry.View) bool { return view.Has(sidecar) }) {
		return false // Find has looked at it
	}
	// The agent deregisters a sidecar with its service, and -exclude may match one of the sidecar's checks.
	atAgent := seen.Local != nil && seen.Local.Agent.Has(key)
	return atAgent || rules.Exclude.Match(sidecar.ID)
}

func anyNeedsWholeList(seen *node.Observation, rules scope.Rules, evidence []Evidence) bool {
	return slices.ContainsFunc(evidence, func(e Evidence) bool { return needsWholeList(seen, rules, e) })
}

// withhold returns the evidence that stands whatever was hidden from the token, and the
// rest as unchecked. It is pure.
func withhold(seen *node.Observation, rules scope.Rules, evidence []Evidence, s sight) ([]Evidence, Gaps) {
	f := &findings{Observation: seen}
	for _, e := range evidence {
		switch {
		case !needsWholeList(seen, rules, e):
			f.evidence = append(f.evidence, e)
		case s.err != nil:
			f.unknown(e.key.ID, "it is not known whether ACLs hide rows of the node: "+s.err.Error(), true)
		case s.level == consul.SeesPart:
			f.unknown(e.key.ID, "ACLs may hide rows of the node that would speak against the delete; the cleanup token needs "+
				report.Rule("service_prefix", "", "read")+", and no rule that denies a service", true)
		case s.otherNamespaces:
			f.unknown("", "the failed node has services in other namespaces, which would be deleted without a record; "+
				"remove those first, with -consul-namespace", true)
		case s.level != consul.SeesAll && e.kind == DeadNode && len(rules.Exclude) > 0:
			f.unknown("", "this Consul does not say whether ACLs hide an entry that -exclude matches; "+
				"use a token whose only policy is global-management, or run without -exclude", true)
		default:
			f.evidence = append(f.evidence, e)
		}
	}
	return f.evidence, f.gaps
}

// askSight finds out how much the token that took a reading is shown.
func askSight(ctx context.Context, client *consul.Client, token secret.Token, self consul.Self,
	seen *node.Observation, rules scope.Rules, evidence []Evidence,
) sight {
	level, err := client.SightOf(ctx, token, self, seen.Node)
	switch {
	case err != nil || level == consul.SeesPart:
		return sight{err: err}
	case slices.ContainsFunc(evidence, func(e Evidence) bool { return e.kind == DeadNode }):
		elsewhere, err := client.HasServicesElsewhere(ctx, token, seen.Catalog)
		return sight{level: level, otherNamespaces: elsewhere, err: err}
	case seen.Local == nil:
		return sight{level: level}
	}
	// Unlike a list, a lookup at the agent is refused aloud. That holds for every version.
	for _, id := range unlistedServices(seen, rules, evidence) {
		switch _, err := client.Holds(ctx, token, id); {
		case errors.Is(err, consul.ErrDenied):
			return sight{level: consul.SeesPart}
		case err != nil:
			return sight{err: fmt.Errorf("%q: %w", id, err)}
		}
	}
	return sight{level: level}
}

// unlistedServices returns the IDs that the agent may hold although it does not list them.
func unlistedServices(seen *node.Observation, rules scope.Rules, evidence []Evidence) []string {
	ids := seen.Local.UnlistedServices()
	for _, e := range evidence {
		if seen.Local.Files == nil && mayHaveExcludedSidecar(seen, rules, e.key) {
			ids = append(ids, registry.SidecarID(e.key.ID))
		}
	}
	return slices.DeleteFunc(ids, func(id string) bool { return !registry.Addressable(id) })
}
