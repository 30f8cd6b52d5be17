package orphan

import (
	"fmt"
	"slices"
	"strings"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
)

// findForced counts one ID as gone without evidence. If a service and a check have it, the service is taken.
// The ID must match in letter case too, since the agent holds two spellings as two entries.
func findForced(seen *node.Observation, rules scope.Rules, id string) ([]Evidence, Gaps) {
	f := &findings{Observation: seen, rules: rules}
	keys := []registry.Key{registry.ServiceKey(id), registry.CheckKey(id)}
	i := slices.IndexFunc(keys, func(key registry.Key) bool {
		return slices.Contains(spellings(key, seen.Views()...), id)
	})
	if i < 0 {
		f.explainUnlisted(id)
		return nil, f.gaps
	}
	var twins []string
	if seen.Local != nil {
		twins = slices.DeleteFunc(spellings(keys[i], seen.Local.Agent), func(held string) bool { return held == id })
	}
	switch {
	case strings.EqualFold(id, registry.ServerServiceID) || strings.EqualFold(id, registry.SerfCheckID):
		f.unknown(id, "it belongs to the Consul servers, and is never removed", true)
	case len(twins) > 0:
		f.unknown(id, fmt.Sprintf("the catalog ignores letter case, so this is also the row of %q, which the agent holds; "+
			"give that one another ID first", twins[0]), true)
	case scope.Protects(rules, keys[i], seen.Views()...):
		f.unknown(id, "-exclude matches it, which beats -force", true)
	default:
		f.gone(Evidence{kind: Forced, key: keys[i], reason: "none: -force names it"})
	}
	return f.evidence, f.gaps
}

// explainUnlisted says why a forced ID was not found. That is a failure if the entry may be there, unseen.
func (f *findings) explainUnlisted(id string) {
	const absent = "the node has no such entry that the token may read"
	service, check := registry.ServiceKey(id), registry.CheckKey(id)
	switch near := slices.Concat(spellings(service, f.Views()...), spellings(check, f.Views()...)); {
	case f.Catalog.Node == nil:
		f.unknown(id, nodeUnseen, true)
	case len(near) > 0:
		f.unknown(id, fmt.Sprintf("%s; it has %q, and -force minds letter case", absent, near[0]), false)
	case f.Local != nil && (f.Local.Knows(service) || f.Local.Knows(check)):
		f.unknown(id, "the agent has a file for it, so ACLs may hide it from the token; give that "+
			report.Rule("service_prefix", "", "read")+" and no rule that denies a service", true)
	default:
		f.unknown(id, absent, false)
	}
}

// spellings lists the IDs in the views that are the key's, if letter case is ignored.
func spellings(key registry.Key, views ...*registry.View) (ids []string) {
	for _, view := range views {
		for _, listed := range node.KeysOf(view) {
			if listed.Kind == key.Kind && strings.EqualFold(listed.ID, key.ID) {
				ids = append(ids, listed.ID)
			}
		}
	}
	return ids
}
