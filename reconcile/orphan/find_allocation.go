package orphan

import (
	"fmt"
	"slices"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/nomad"
)

// NomadUnasked is the reason why nothing of Nomad's is judged without its address.
const NomadUnasked = "Nomad was not asked; set -nomad-addr or NOMAD_ADDR"

func (f *findings) findAllocation(key registry.Key, id string) {
	if f.Nomad == nil {
		f.unknown(key.ID, NomadUnasked, false)
		return
	}
	answer, asked := f.Nomad.Allocations[id]
	e := Evidence{kind: DeadAlloc, key: key, unit: node.UnitOfService(key.ID), reason: fmt.Sprintf("Nomad says that allocation %.8s is %s", id, answer.Status)}
	switch {
	case !asked, answer.Status == nomad.Running:
	case answer.Err != nil:
		f.unknown(key.ID, answer.Err.Error(), true)
	case answer.Status == nomad.Complete, answer.Status == nomad.Failed, answer.Status == nomad.Lost && f.rules.IncludeLost:
		f.gone(e)
	case answer.Status == nomad.Lost:
		f.unknown(key.ID, "its allocation is lost and may still be serving; -include-lost counts it as gone", false)
	case answer.Status == nomad.NotFound:
		f.findUnknownAllocation(e, id)
	default:
		f.unknown(key.ID, fmt.Sprintf("its allocation is %q and may be serving", answer.Status), false)
	}
}

// findUnknownAllocation counts "not found" as evidence only from the Nomad that runs this node.
func (f *findings) findUnknownAllocation(e Evidence, id string) {
	nodes := f.Nomad.Nodes
	ready := slices.ContainsFunc(nodes, func(n nomad.Node) bool { return n.Status == nomad.Ready })
	unsure := slices.ContainsFunc(nodes, func(n nomad.Node) bool { return n.Status != nomad.Ready && n.Status != nomad.Down })
	e.onAbsence = true
	switch {
	case f.Nomad.NodeErr != nil:
		f.unknown(e.key.ID, f.Nomad.NodeErr.Error(), true)
	case len(nodes) == 0:
		f.unknown(e.key.ID, "Nomad knows neither its allocation nor this node; is it the right cluster and region?", f.Local != nil)
	case scope.Protects(f.rules, e.key, f.Views()...):
	case f.clients.other != "":
		f.unknown(e.key.ID, fmt.Sprintf("Nomad does not know its allocation, "+
			"but a client of another Nomad cluster runs on this node, as %q", f.clients.other), false)
	case f.clients.doubtful != "":
		f.unknown(e.key.ID, fmt.Sprintf("Nomad does not know its allocation, "+
			"and %q may be a client of another Nomad cluster; "+
			"if that client is gone, remove its service with regkeep cleanup -force", f.clients.doubtful), true)
	case f.answersProbe(e.key.ID):
		f.unknown(e.key.ID, "Nomad does not know its allocation, but the service answers the agent's probe, "+
			"so another Nomad cluster may run it; if not, remove it with regkeep cleanup -force", true)
	case unsure:
		f.unknown(e.key.ID, "Nomad does not know its allocation, and is not in touch with the node", false)
	case ready:
		e.reason = fmt.Sprintf("Nomad lists this node as ready and does not know allocation %.8s", id)
		if len(f.clients.gone) > 0 {
			e.reason += fmt.Sprintf(", and %q is left over from a Nomad client that is gone", f.clients.gone[0])
		}
		f.gone(e)
	case f.rules.IncludeLost:
		e.reason = fmt.Sprintf("Nomad lists this node as down and does not know allocation %.8s", id)
		f.gone(e)
	default:
		f.unknown(e.key.ID, "Nomad does not know its allocation, but the node is down and may still be serving; -include-lost counts it as gone", false)
	}
}

// answersProbe reports whether the local agent reaches a service over the network. A status in the
// catalog may be frozen, and a TTL check passes for a while after its owner has gone, so neither counts.
func (f *findings) answersProbe(serviceID string) bool {
	answers := func(check *registry.Check) bool { return check.Status != registry.Critical && isProbe(check) }
	return f.Local != nil && slices.ContainsFunc(f.Local.Agent.ChecksOf(serviceID), answers)
}

// isProbe reports whether a check connects to its service.
func isProbe(check *registry.Check) bool {
	return slices.Contains([]string{"http", "tcp", "grpc", "h2ping"}, check.Type)
}
