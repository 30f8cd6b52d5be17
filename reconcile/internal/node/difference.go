package node

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"regkeep/registry"
)

// Difference is a way in which an entry's catalog row is not what the agent holds.
// Rows that the agent does not hold are left to the search for orphans.
type Difference struct {
	Reason  string
	Since   time.Time // every reading from then on has shown a difference
	Missing bool      // there is no row
	Twin    bool      // no repair can end it
	// OfHealth is set if it began with a change of the check's status at the agent, and so not in the catalog.
	OfHealth bool
}

// Differences compares one reading's agent and catalog. It leaves Since unset.
func (o *Observation) Differences() map[registry.Key]Difference {
	if o.Catalog == nil || o.Catalog.Node == nil {
		return nil
	}
	found := map[registry.Key]Difference{}
	note := func(key registry.Key, reason string) {
		if reason != "" {
			found[key] = Difference{Reason: reason, Missing: !o.Catalog.Has(key)}
		}
	}
	// Of two IDs that differ only in case, the catalog can hold one. The other
	// is not served, and repairing them would never end.
	agent := o.Local.Agent
	var twins []registry.Key
	for _, service := range agent.Services {
		if other := agent.Service(service.ID); other != service {
			twins = append(twins, registry.ServiceKey(other.ID))
		} else {
			note(registry.ServiceKey(service.ID), compareService(service, o.Catalog))
		}
	}
	for _, check := range agent.Checks {
		if other := agent.Check(check.ID); other != check {
			twins = append(twins, registry.CheckKey(other.ID))
		} else {
			note(registry.CheckKey(check.ID), compareCheck(check, o.Catalog))
		}
	}
	for _, key := range twins {
		found[key] = Difference{Twin: true, Missing: !o.Catalog.Has(key),
			Reason: fmt.Sprintf("%s has a twin whose ID differs only in letter case, and the catalog holds one of them; give one another ID", key)}
	}
	return found
}

func compareCheck(check *registry.Check, catalog *registry.Catalog) string {
	switch row := catalog.Check(check.ID); {
	case row == nil:
		return fmt.Sprintf("check %q is missing from the catalog", check.ID)
	case row.Status != check.Status:
		return fmt.Sprintf("check %q is %s at the agent and %s in the catalog", check.ID, check.Status, row.Status)
	}
	return ""
}

func compareService(service *registry.Service, catalog *registry.Catalog) string {
	row := catalog.Service(service.ID)
	if row == nil {
		return "the service is missing from the catalog"
	}
	if other := otherwise(service, row); other != "" {
		return "the catalog has " + other
	}
	return ""
}

// FileOtherwise is otherwise for a file. It is "" for a check's, and if running is not the file's service.
func FileOtherwise(running *registry.Service, e *registry.Entry) string {
	var file struct{ Service *registry.Service }
	if e.Kind != registry.KindService || running == nil || running.ID != e.ID || json.Unmarshal(e.Definition, &file) != nil {
		return ""
	}
	file.Service.Weights = cmp.Or(file.Service.Weights, running.Weights) // the agent has defaults for them
	return otherwise(running, file.Service)
}

// otherwise says what a copy of one of the agent's services has in place of the agent's own, or is "".
func otherwise(service, other *registry.Service) string {
	switch {
	case service.Name != other.Name:
		return "another service name"
	case service.Address != other.Address || !samePorts(service, other):
		return "another address or port"
	case service.Weights != other.Weights:
		return "other weights"
	case !maps.Equal(service.Meta, other.Meta):
		return "other meta"
	case !service.EnableTagOverride && !slices.Equal(service.Tags, other.Tags):
		return "other tags"
	}
	return ""
}

// samePorts ignores Port beside Ports, since only some reads fill it in.
func samePorts(a, b *registry.Service) bool {
	if len(a.Ports) > 0 && len(b.Ports) > 0 {
		return slices.Equal(a.Ports, b.Ports)
	}
	return mainPort(a) == mainPort(b)
}

func mainPort(s *registry.Service) int {
	if i := slices.IndexFunc(s.Ports, func(p registry.NamedPort) bool { return p.Default }); i >= 0 {
		return s.Ports[i].Port
	}
	return s.Port
}
