package orphan

import (
	"fmt"
	"slices"
	"strings"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/report"
	"regkeep/reconcile/internal/scope"
	"regkeep/registry"
	"regkeep/registry/nomad"
)

// Evidence is one reason to hold that an entry is gone.
type Evidence struct {
	kind      Kind
	key       registry.Key
	reason    string
	onAbsence bool // nothing speaks against the entry but that something was not found
	departed  bool // the intent log saw it being deregistered
	unit      registry.Key
}

// findings collects what Find finds.
type findings struct {
	*node.Observation
	rules    scope.Rules
	departed map[registry.Key]bool
	evidence []Evidence
	gaps     gaps
}

func (v *findings) unknown(id, reason string, failure bool) {
	v.gaps.add(Unchecked{Reason: reason, Count: 1, Examples: []string{strings.TrimSuffix(v.Node+"/"+id, "/")}, Failure: failure})
}

func (v *findings) gone(c Evidence) {
	if !scope.Protects(v.rules, c.key, v.Views()...) {
		v.evidence = append(v.evidence, c)
	}
}

// Find returns the evidence that one reading holds against a node's entries, and
// what it could not decide. departed has the folded keys of the entries that the intent
// log saw being deregistered. Each kind of evidence stands on its own, so that less
// information never gives more evidence.
func Find(s *node.Observation, rules scope.Rules, departed map[registry.Key]bool) ([]Evidence, []Unchecked) {
	v := &findings{Observation: s, rules: rules, departed: departed}
	switch {
	case s.Catalog.Node == nil:
		v.unknown("", "the node is not in the catalog, or the token lacks "+report.Rule("node_prefix", "", "read"), true)
	case s.Catalog.Serf() == "":
		v.unknown("", "the node has no Consul agent, so its rows are someone else's to keep", false)
	case s.Local != nil && s.Catalog.Node.ID != "" && !strings.EqualFold(s.Catalog.Node.ID, s.Local.NodeID):
		v.unknown("", "the catalog has this node's name under another node ID", true)
	default:
		for _, service := range s.Services() {
			v.findService(service)
		}
		for _, check := range s.Catalog.Checks {
			v.findCheck(check)
		}
	}
	return v.evidence, v.gaps
}

func (v *findings) findService(service *registry.Service) {
	if strings.EqualFold(service.ID, registry.ServerServiceID) {
		return
	}
	key := registry.ServiceKey(service.ID)
	allocation := nomad.AllocationOf(service.ID)
	switch {
	case allocation != "":
		v.findAllocation(key, allocation)
	case v.Local == nil:
		v.unknown(service.ID, "only its own node's agent can vouch for it; run cleanup on that node", false)
	}
	if v.Local == nil {
		return
	}
	if parent := node.NomadParent(service); parent != "" && v.agentLacks(parent) {
		v.gone(Evidence{kind: ParentlessSidecar, key: key, unit: node.UnitOfService(service.ID), reason: fmt.Sprintf("it is the sidecar of %q, which the agent does not know", parent)})
	}
	if v.agentLacks(service.ID) {
		v.catalogOnly(key, node.UnitOfService(service.ID))
	}
}

// agentLacks is true only on the agent's own "unknown service": its list may be
// filtered.
func (v *findings) agentLacks(serviceID string) bool {
	if v.Local.Knows(registry.ServiceKey(serviceID)) {
		return false
	}
	err, asked := v.Local.Absent[serviceID]
	// The agent cannot be asked for such an ID. Its list will do if that has a
	// service of the same name, since the filter goes by name.
	if row := v.Catalog.Service(serviceID); asked && row != nil && !registry.Addressable(serviceID) &&
		slices.ContainsFunc(v.Local.Agent.Services, func(s *registry.Service) bool { return s.Name == row.Name }) {
		return true
	}
	if err != nil {
		v.unknown(serviceID, "the agent would not say whether it holds the service: "+err.Error(), registry.Addressable(serviceID))
	}
	return asked && err == nil
}

func (v *findings) catalogOnly(key, unit registry.Key) {
	c := Evidence{kind: CatalogOnly, key: key, unit: unit, departed: v.departed[key.Folded()]}
	c.reason = fmt.Sprintf("the catalog has this %s and the node's agent does not know it", key.Kind)
	if c.departed {
		c.reason = fmt.Sprintf("this %s was deregistered at the agent and the catalog still has it", key.Kind)
	}
	v.gone(c)
}

// findCheck looks for lone checks. The agent cannot be asked for one check, so
// its list counts only where the token is seen to read what the check belongs to.
func (v *findings) findCheck(check *registry.Check) {
	key := registry.CheckKey(check.ID)
	if v.Local == nil || strings.EqualFold(check.ID, registry.SerfCheckID) || v.Local.Knows(key) {
		return
	}
	switch service := v.Local.Agent.Service(check.ServiceID); {
	case check.ServiceID == "" && !v.Local.SeesNode:
		v.unknown(check.ID, "the agent may be hiding node-level checks; the token needs "+report.Rule("node", v.Node, "read"), true)
	case check.ServiceID == "", service != nil && service.Name == check.ServiceName:
		v.catalogOnly(key, node.UnitOfCheck(check))
	}
}
