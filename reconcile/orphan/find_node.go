package orphan

import (
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
	"regkeep/tokens/wait"
)

// downFor is how long Nomad must have listed a node as down.
const downFor = time.Hour

// findDeadNode decides whether a whole node is dead. member is what gossip says of
// it, if anything; named is set if the operator gave its name.
func findDeadNode(seen *node.Observation, rules scope.Rules, member consul.Member, named bool) ([]Evidence, Gaps) {
	f := &findings{Observation: seen, rules: rules}
	if seen.Local != nil || seen.Catalog.Node == nil || seen.Catalog.Serf() != registry.Critical {
		return nil, nil
	}
	longDown := func(n nomad.Node) bool {
		// Either clock may run ahead, so the hour must have passed by both.
		now := wait.Earliest(seen.Now, seen.Nomad.Now)
		return n.Status == nomad.Down && n.StatusUpdatedAt > 0 && now.Sub(time.Unix(n.StatusUpdatedAt, 0)) >= downFor
	}
	switch {
	case member.Server || seen.Catalog.Service(registry.ServerServiceID) != nil:
		f.unknown("", "the failed node is a Consul server", false)
	case member.Alive:
		f.unknown("", "the catalog has the node as failed, but the local agent hears from it", false)
	case slices.ContainsFunc(seen.Catalog.Services, func(row *registry.Service) bool { return rules.Exclude.Match(row.ID) }),
		slices.ContainsFunc(seen.Catalog.Checks, func(row *registry.Check) bool { return rules.Exclude.Match(row.ID) }):
		f.unknown("", "the failed node holds an entry that -exclude matches", false)
	case named:
		f.evidence = []Evidence{{kind: DeadNode, onAbsence: true, reason: "its agent has failed, and -node names it"}}
	case seen.Nomad != nil && seen.Nomad.NodeErr != nil:
		f.unknown("", seen.Nomad.NodeErr.Error(), true)
	case seen.Nomad != nil && len(seen.Nomad.Nodes) > 0 && !slices.ContainsFunc(seen.Nomad.Nodes, func(n nomad.Node) bool { return !longDown(n) }):
		f.evidence = []Evidence{{kind: DeadNode, onAbsence: true, reason: "its agent has failed, and Nomad has listed it as down for over an hour"}}
	case seen.Nomad == nil:
		f.unknown("", "its agent has failed, and Nomad was not asked whether it is down; name it with -node to remove it", false)
	default:
		f.unknown("", "its agent has failed, but Nomad has not listed it as down for an hour; name it with -node to remove it", false)
	}
	return f.evidence, f.gaps
}
