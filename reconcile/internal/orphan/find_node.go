package orphan

import (
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
)

// downFor is how long Nomad must have listed a node as down.
const downFor = time.Hour

// findDeadNode decides whether a whole node is dead. member is what gossip says of
// it, if anything; named is set if the operator gave its name.
func findDeadNode(s *node.Observation, rules scope.Rules, member consul.Member, named bool) ([]Evidence, gaps) {
	v := &findings{Observation: s, rules: rules}
	if s.Local != nil || s.Catalog.Node == nil || s.Catalog.Serf() != registry.Critical {
		return nil, nil
	}
	longDown := func(n nomad.Node) bool {
		return n.Status == nomad.Down && n.StatusUpdatedAt > 0 && s.Now.Sub(time.Unix(n.StatusUpdatedAt, 0)) >= downFor
	}
	switch {
	case member.Server || s.Catalog.Service(registry.ServerServiceID) != nil:
		v.unknown("", "the failed node is a Consul server", false)
	case member.Alive:
		v.unknown("", "the catalog has the node as failed, but the local agent hears from it", false)
	case slices.ContainsFunc(s.Catalog.Services, func(row *registry.Service) bool { return rules.Exclude.Match(row.ID) }),
		slices.ContainsFunc(s.Catalog.Checks, func(row *registry.Check) bool { return rules.Exclude.Match(row.ID) }):
		v.unknown("", "the failed node holds an entry that -exclude matches", false)
	case named:
		v.evidence = []Evidence{{kind: DeadNode, onAbsence: true, reason: "its agent has failed, and -node names it"}}
	case s.Nomad != nil && s.Nomad.NodeErr != nil:
		v.unknown("", s.Nomad.NodeErr.Error(), true)
	case s.Nomad != nil && len(s.Nomad.Nodes) > 0 && !slices.ContainsFunc(s.Nomad.Nodes, func(n nomad.Node) bool { return !longDown(n) }):
		v.evidence = []Evidence{{kind: DeadNode, onAbsence: true, reason: "its agent has failed, and Nomad has listed it as down for over an hour"}}
	default:
		v.unknown("", "its agent has failed, but Nomad has not listed it as down for an hour; name it with -node to remove it", false)
	}
	return v.evidence, v.gaps
}
