package orphan

import (
	"fmt"
	"slices"
	"strings"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/nomad"
)

// Evidence is one reason to hold that an entry is gone.
type Evidence struct {
	kind      Kind
	key       registry.Key
	reason    string
	onAbsence bool // the only evidence is that something was not found
	departed  bool // the intent log saw it being deregistered
	unit      registry.Key
}

// findings collects what Find finds.
type findings struct {
	*node.Observation
	rules    scope.Rules
	departed map[registry.Key]bool
	clients  strangeClients
	evidence []Evidence
	gaps     Gaps
}

func (f *findings) unknown(id, reason string, failure bool) {
	f.gaps.Add(Unchecked{Reason: reason, Count: 1, Examples: []string{strings.TrimSuffix(f.Node+"/"+id, "/")}, Failure: failure})
}

var nodeUnseen = "the node is not in the catalog, or the token lacks " + report.Rule("node_prefix", "", "read")

func (f *findings) gone(e Evidence) {
	if !scope.Protects(f.rules, e.key, f.Views()...) {
		f.evidence = append(f.evidence, e)
	}
}

// Find returns the evidence that one reading holds against a node's entries, and
// what it could not decide. departed has the folded keys of the entries that the intent
// log saw being deregistered. Each kind of evidence stands on its own, so that less
// information never gives more evidence.
func Find(seen *node.Observation, rules scope.Rules, departed map[registry.Key]bool) ([]Evidence, []Unchecked) {
	f := &findings{Observation: seen, rules: rules, departed: departed}
	switch {
	case seen.Catalog.Node == nil:
		f.unknown("", nodeUnseen, true)
	case seen.Catalog.Serf() == "":
		f.unknown("", "the node has no Consul agent, so its rows are someone else's to keep", false)
	case seen.Local != nil && seen.Catalog.Node.ID != "" && !strings.EqualFold(seen.Catalog.Node.ID, seen.Local.NodeID):
		f.unknown("", "the catalog has this node's name under another node ID", true)
	default:
		f.clients = findStrangeClients(seen)
		for _, id := range f.clients.gone {
			f.unknown(id, "it is left over from a Nomad client that is gone or has another address; "+
				"remove it with regkeep cleanup -force", false)
		}
		for _, service := range seen.Services() {
			f.findService(service)
		}
		for _, check := range seen.Catalog.Checks {
			f.findCheck(check)
		}
	}
	return f.evidence, f.gaps
}

func (f *findings) findService(service *registry.Service) {
	if strings.EqualFold(service.ID, registry.ServerServiceID) {
		return
	}
	key := registry.ServiceKey(service.ID)
	allocation := nomad.AllocationOf(service.ID)
	switch {
	case allocation != "":
		f.findAllocation(key, allocation)
	case f.Local == nil:
		f.unknown(service.ID, "only its own node's agent can vouch for it; run cleanup on that node", false)
	}
	if f.Local == nil {
		return
	}
	if parent := node.NomadParent(service); parent != "" && f.agentLacks(parent) {
		f.gone(Evidence{kind: ParentlessSidecar, key: key, unit: node.UnitOfService(service.ID), reason: fmt.Sprintf("it is the sidecar of %q, which the agent does not know", parent)})
	}
	if f.agentLacks(service.ID) {
		f.catalogOnly(key, node.UnitOfService(service.ID))
	}
}

// agentLacks is true only on the agent's own "unknown service": its list may be
// filtered.
func (f *findings) agentLacks(serviceID string) bool {
	if f.Local.Knows(registry.ServiceKey(serviceID)) {
		return false
	}
	err, asked := f.Local.Absent[serviceID]
	// The agent cannot be asked for such an ID. Its list will do if that has a
	// service of the same name, since the filter goes by name.
	if row := f.Catalog.Service(serviceID); asked && row != nil && !registry.Addressable(serviceID) &&
		slices.ContainsFunc(f.Local.Agent.Services, func(s *registry.Service) bool { return s.Name == row.Name }) {
		return true
	}
	if err != nil {
		f.unknown(serviceID, "the agent would not say whether it holds the service: "+err.Error(), registry.Addressable(serviceID))
	}
	return asked && err == nil
}

func (f *findings) catalogOnly(key, unit registry.Key) {
	e := Evidence{kind: CatalogOnly, key: key, unit: unit, departed: f.departed[key.Folded()]}
	e.reason = fmt.Sprintf("the catalog has this %s and the node's agent does not know it", key.Kind)
	if e.departed {
		e.reason = fmt.Sprintf("this %s was deregistered at the agent and the catalog still has it", key.Kind)
	}
	f.gone(e)
}

// findCheck looks for lone checks. The agent cannot be asked for one check, so
// its list counts only where the token is seen to read what the check belongs to.
func (f *findings) findCheck(check *registry.Check) {
	key := registry.CheckKey(check.ID)
	if f.Local == nil || strings.EqualFold(check.ID, registry.SerfCheckID) || f.Local.Knows(key) {
		return
	}
	switch service := f.Local.Agent.Service(check.ServiceID); {
	case check.ServiceID == "" && !f.Local.SeesNode:
		f.unknown(check.ID, "the agent may be hiding node-level checks; the token needs "+report.Rule("node", f.Node, "read"), true)
	case check.ServiceID == "", service != nil && service.Name == check.ServiceName:
		f.catalogOnly(key, node.UnitOfCheck(check))
	}
}
