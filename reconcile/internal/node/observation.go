// Package node holds what is known of a node. An Observation is one reading, of
// the whole node or of some units. The Cache is the sum of the readings, by unit.
// The package does no I/O.
//
// A unit is a service with its checks and its sidecar, or one node-level check.
// Its key is registry.UnitKey.
package node

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"regkeep/registry"
	"regkeep/registry/nomad"
)

// Observation is one reading of one node.
type Observation struct {
	Now  time.Time
	Node string
	// Only has the units that were read. It is nil if the whole node was.
	Only    map[registry.Key]bool
	Catalog *registry.Catalog // nil if the servers could not be read
	Local   *Local            // nil for another node, whose agent is never asked
	Nomad   *nomad.NodeReport // nil if Nomad was not consulted
}

// ErrStale is returned by each write to the catalog, and each delete, whose reading is not FromLeader.
var ErrStale = errors.New("the catalog was not read from the leader, so nothing was written")

// FromLeader reports whether the catalog came from the leader. It is false of a nil Observation.
func (o *Observation) FromLeader() bool { return o != nil && o.Catalog != nil && o.Catalog.FromLeader }

// MismatchLasts is how long a file that is not what the agent holds may be put down to a write,
// a reload or a wipe that is under way.
const MismatchLasts = 10 * time.Second

// Local is what this node's agent shows.
type Local struct {
	NodeID string
	Agent  *registry.View
	// Files is nil without a data directory. OnDisk has its keys, folded.
	Files  registry.Set
	OnDisk map[registry.Key]bool
	// Broken has a message for each file that cannot be used.
	Broken          []string
	OtherNamespaces []*registry.Entry
	// Leftovers has the entries that have a file and are not listed: true if the agent does not hold one,
	// as also during a reload, and false if it hides it from the token. An entry is missing if that is not
	// known. Only a reading of the whole node looks for them.
	Leftovers map[registry.Key]bool
	// Absent has the answer for each service asked for by ID that the agent did
	// not return: nil for "unknown service", else why that is no proof.
	Absent map[string]error
	// SeesNode is set if the agent is known to show node-level checks to the token.
	SeesNode bool
	// Reloading is set if the agent has just stopped listing an entry that it has
	// a file for, as it does during a reload.
	Reloading bool
	// ConfigChanged is set if an entry from Consul's configuration has gone or come back
	// since the last whole reading, while its row stayed. That too is a sign of a reload.
	ConfigChanged bool
}

// Knows reports whether there is any sign of the entry at the agent.
func (l *Local) Knows(key registry.Key) bool { return l.Agent.Has(key) || l.OnDisk[key.Folded()] }

// UnlistedServices returns the IDs of the services that the agent has a file for and does not list, in no order.
func (l *Local) UnlistedServices() (ids []string) {
	for key := range l.Files {
		if key.Kind == registry.KindService && !l.Agent.Has(key) {
			ids = append(ids, key.ID)
		}
	}
	return ids
}

// Covers reports whether a unit was read.
func (o *Observation) Covers(unit registry.Key) bool { return o.Only == nil || o.Only[unit] }

// Views returns the catalog's view, and the agent's if there is one.
func (o *Observation) Views() []*registry.View {
	if o.Local == nil {
		return []*registry.View{o.Catalog.View}
	}
	return []*registry.View{o.Catalog.View, o.Local.Agent}
}

// Services lists the catalog's services, then those that only the agent has.
func (o *Observation) Services() []*registry.Service {
	all := slices.Clone(o.Catalog.Services)
	if o.Local != nil {
		for _, service := range o.Local.Agent.Services {
			if o.Catalog.Service(service.ID) == nil {
				all = append(all, service)
			}
		}
	}
	return all
}

// Allocations lists the Nomad allocations that the services belong to.
func (o *Observation) Allocations() []string { return allocationsOf(o.Services()) }

func allocationsOf(services []*registry.Service) (ids []string) {
	for _, service := range services {
		if id := nomad.AllocationOf(service.ID); id != "" {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// NomadParent returns the ID of the service that a Nomad sidecar belongs to, or "".
func NomadParent(service *registry.Service) string {
	parent := service.Proxy.DestinationServiceID
	if nomad.AllocationOf(service.ID) == "" || service.ID != registry.SidecarID(parent) {
		return ""
	}
	return parent
}

// ServiceName is the name of the service that an entry is or belongs to, or "".
func ServiceName(view *registry.View, key registry.Key) string {
	if service := view.Service(key.ID); key.Kind == registry.KindService && service != nil {
		return service.Name
	}
	if check := view.Check(key.ID); key.Kind == registry.KindCheck && check != nil {
		return check.ServiceName
	}
	return ""
}

// KeysOf lists the keys of a view's services, then those of its checks.
func KeysOf(view *registry.View) (keys []registry.Key) {
	for _, service := range view.Services {
		keys = append(keys, registry.ServiceKey(service.ID))
	}
	for _, check := range view.Checks {
		keys = append(keys, registry.CheckKey(check.ID))
	}
	return keys
}

// UnitOfService is the key of a service's unit.
func UnitOfService(id string) registry.Key { return registry.UnitKey(registry.ServiceKey(id), "") }

// UnitOfCheck is the key of a check's unit.
func UnitOfCheck(check *registry.Check) registry.Key {
	return registry.UnitKey(registry.CheckKey(check.ID), check.ServiceID)
}

// UnitOfFile is the key of a stored entry's unit.
func UnitOfFile(e *registry.Entry) registry.Key { return registry.UnitKey(e.Key, e.ServiceID) }

// Membership is how the catalog sees the node itself.
type Membership struct {
	Listed   bool // false also if the node is hidden from the token
	ID, Serf string
}

// MembershipIn reads the node's own rows.
func MembershipIn(catalog *registry.Catalog) Membership {
	if catalog == nil || catalog.Node == nil {
		return Membership{}
	}
	return Membership{Listed: true, ID: catalog.Node.ID, Serf: catalog.Serf()}
}

// Trouble says why the catalog serves nothing that this agent writes, or is "".
func (m Membership) Trouble(agentNodeID string) string {
	switch {
	case !m.Listed:
		return "" // the search for orphans reports that
	case m.ID != "" && !strings.EqualFold(m.ID, agentNodeID):
		return fmt.Sprintf("the catalog has this node's name under the node ID %s, the agent has %s, and the servers refuse its writes; "+
			"if another machine uses the name, rename one; if not, run consul leave here and start the agent again", m.ID, agentNodeID)
	case m.Serf != registry.Passing:
		return "the servers do not see this agent as alive, so none of its services is served; check consul members, and that the gossip port is open both ways"
	}
	return ""
}
