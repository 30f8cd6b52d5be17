package orphan

import (
	"slices"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
	"regkeep/registry/nomad"
)

// strangeClients has the service IDs of the Nomad clients that advertise themselves on a node, at
// an address that our Nomad does not list. Such a service belongs to another cluster, or is left
// over from before our client's address changed: the ID depends on the address, and Nomad never
// removes the old one.
type strangeClients struct {
	other    string   // a client that is alive and is not ours
	doubtful string   // one of which nothing says whether it is alive
	gone     []string // those that are left over
}

// findStrangeClients is pure.
func findStrangeClients(seen *node.Observation) (found strangeClients) {
	if seen.Nomad == nil || seen.Nomad.NodeErr != nil || len(seen.Nomad.Nodes) == 0 {
		return found
	}
	// The agent's checks are true even where the catalog's are frozen.
	view := seen.Catalog.View
	if seen.Local != nil {
		view = seen.Local.Agent
	}
	var strangers []*registry.Service
	var ourChecks []*registry.Check
	var ourPorts []int
	for _, service := range seen.Services() {
		if !nomad.IsClient(service.ID) || isUnknownToAgent(seen.Local, service.ID) {
			continue
		}
		listensThere := func(n nomad.Node) bool { return n.ListensOn(service.Address, service.Port) }
		if slices.ContainsFunc(seen.Nomad.Nodes, listensThere) {
			ourChecks, ourPorts = append(ourChecks, view.ChecksOf(service.ID)...), append(ourPorts, service.Port)
		} else {
			strangers = append(strangers, service)
		}
	}
	// A client that binds every address is probed on the same one after a move, and answers its old
	// check too. The output of a check begins with the URL that was probed.
	answeredByOther := func(check *registry.Check) bool {
		reachesOurs := check.Output() != "" && slices.ContainsFunc(ourChecks, check.SameOutput)
		return check.Status != registry.Critical && !reachesOurs
	}
	awaitsFirstProbe := func(check *registry.Check) bool { return isProbe(check) && check.Output() == "" }
	for _, service := range strangers {
		checks := view.ChecksOf(service.ID)
		// With verify_https_client, Nomad registers no check. Only the address then tells it from ours.
		looksLikeOurs := len(ourChecks) == 0 && slices.Contains(ourPorts, service.Port) && view.Service(service.ID) != nil
		switch {
		case slices.ContainsFunc(checks, answeredByOther):
			found.other = service.ID
		case len(checks) > 0 && !slices.ContainsFunc(checks, awaitsFirstProbe), looksLikeOurs && len(checks) == 0:
			found.gone = append(found.gone, service.ID)
		default:
			found.doubtful = service.ID
		}
	}
	return found
}

// isUnknownToAgent is true only on the agent's own "unknown service". local may be nil.
func isUnknownToAgent(local *node.Local, serviceID string) bool {
	if local == nil || local.Knows(registry.ServiceKey(serviceID)) {
		return false
	}
	err, asked := local.Absent[serviceID]
	return asked && err == nil
}
