package orphan

import (
	"fmt"
	"slices"
	"strconv"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
	"regkeep/registry/nomad"
)

func (v *findings) findAllocation(key registry.Key, id string) {
	if v.Nomad == nil {
		v.unknown(key.ID, "Nomad was not asked; set -nomad-addr or NOMAD_ADDR", false)
		return
	}
	answer, asked := v.Nomad.Allocations[id]
	c := Evidence{kind: DeadAlloc, key: key, unit: node.UnitOfService(key.ID), reason: fmt.Sprintf("Nomad says that allocation %.8s is %s", id, answer.Status)}
	switch {
	case !asked, answer.Status == nomad.Running:
	case answer.Err != nil:
		v.unknown(key.ID, answer.Err.Error(), true)
	case answer.Status == nomad.Complete, answer.Status == nomad.Failed, answer.Status == nomad.Lost && v.rules.IncludeLost:
		v.gone(c)
	case answer.Status == nomad.Lost:
		v.unknown(key.ID, "its allocation is lost and may still be serving; -include-lost counts it as gone", false)
	case answer.Status == nomad.NotFound:
		v.findUnknownAllocation(c, id)
	default:
		v.unknown(key.ID, fmt.Sprintf("its allocation is %s and may be serving", strconv.Quote(answer.Status)), false)
	}
}

// findUnknownAllocation believes "not found" only from the Nomad that runs this node.
func (v *findings) findUnknownAllocation(c Evidence, id string) {
	nodes := v.Nomad.Nodes
	ready := slices.ContainsFunc(nodes, func(n nomad.Node) bool { return n.Status == nomad.Ready })
	unsure := slices.ContainsFunc(nodes, func(n nomad.Node) bool { return n.Status != nomad.Ready && n.Status != nomad.Down })
	c.onAbsence = true
	switch {
	case v.Nomad.NodeErr != nil:
		v.unknown(c.key.ID, v.Nomad.NodeErr.Error(), true)
	case len(nodes) == 0:
		v.unknown(c.key.ID, "Nomad knows neither its allocation nor this node; is it the right cluster and region?", v.Local != nil)
	case v.hasOtherNomad():
		v.unknown(c.key.ID, "Nomad does not know its allocation, but a client of another Nomad cluster runs on this node", false)
	case unsure:
		v.unknown(c.key.ID, "Nomad does not know its allocation, and is not in touch with the node", false)
	case ready:
		c.reason = fmt.Sprintf("Nomad lists this node as ready and does not know allocation %.8s", id)
		v.gone(c)
	case v.rules.IncludeLost:
		c.reason = fmt.Sprintf("Nomad lists this node as down and does not know allocation %.8s", id)
		v.gone(c)
	default:
		v.unknown(c.key.ID, "Nomad does not know its allocation, but the node is down and may still be serving; -include-lost counts it as gone", false)
	}
}

// hasOtherNomad looks for a Nomad client that advertises itself on this node and
// is none of those that our Nomad lists. Either view may have lost sight of it.
func (v *findings) hasOtherNomad() bool {
	other := func(s *registry.Service) bool {
		return nomad.IsClient(s.ID) && !slices.ContainsFunc(v.Nomad.Nodes, func(n nomad.Node) bool { return n.ListensOn(s.Address, s.Port) })
	}
	return slices.ContainsFunc(v.Views(), func(view *registry.View) bool { return slices.ContainsFunc(view.Services, other) })
}
