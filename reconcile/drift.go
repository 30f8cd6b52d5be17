package reconcile

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"regkeep/registry"
)

const (
	// driftAfter is how long a difference must last to be more than the agent's
	// own sync under way.
	driftAfter = time.Second
	// justWritten is the time after regkeep's own write in which a difference
	// needs no wait: the agent syncs before it answers.
	justWritten = 3 * time.Second
)

// drift is a difference between agent and catalog.
type drift struct {
	reason string
	since  time.Time
	twin   bool // no repair can end it
}

// findDrift compares what the agent holds with its rows. Rows that the agent does
// not hold are judge's business.
func findDrift(s *scene, old, next sinceMap) map[registry.Key]drift {
	found := map[registry.Key]drift{}
	if s.catalog.Node == nil {
		return found // hidden, or not joined yet; judge reports it
	}
	note := func(key registry.Key, reason string) {
		if reason != "" {
			found[key] = drift{reason: reason, since: old.carry(next, task{actRepair, key}, s.now)}
		}
	}
	// Of two IDs that differ only in case, the catalog can hold one. The other
	// is not served, and repairing them would never end.
	agent := s.local.agent
	var twins []registry.Key
	for _, service := range agent.Services {
		if other := agent.Service(service.ID); other != service {
			twins = append(twins, registry.ServiceKey(other.ID))
		} else {
			note(registry.ServiceKey(service.ID), serviceDiff(service, s.catalog.Service(service.ID)))
		}
	}
	for _, check := range agent.Checks {
		switch other, row := agent.Check(check.ID), s.catalog.Check(check.ID); {
		case other != check:
			twins = append(twins, registry.CheckKey(other.ID))
		case row == nil:
			note(registry.CheckKey(check.ID), fmt.Sprintf("check %q is missing from the catalog", check.ID))
		case row.Status != check.Status:
			note(registry.CheckKey(check.ID), fmt.Sprintf("check %q is %s at the agent and %s in the catalog", check.ID, check.Status, row.Status))
		}
	}
	for _, key := range twins {
		found[key] = drift{twin: true, since: old.carry(next, task{actRepair, key}, s.now),
			reason: fmt.Sprintf("%s has a twin whose ID differs only in letter case, and the catalog holds one of them; give one another ID", key)}
	}
	return found
}

func serviceDiff(service, row *registry.Service) string {
	switch {
	case row == nil:
		return "the service is missing from the catalog"
	case service.Name != row.Name:
		return "the catalog has another service name"
	case service.Address != row.Address || !samePorts(service, row):
		return "the catalog has another address or port"
	case service.Weights != row.Weights:
		return "the catalog has other weights"
	case !maps.Equal(service.Meta, row.Meta):
		return "the catalog has other meta"
	case !service.EnableTagOverride && !slices.Equal(service.Tags, row.Tags):
		return "the catalog has other tags"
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

// driftDue returns when an entry's difference counts as drift.
func (s *snapshot) driftDue(key registry.Key) time.Time {
	if s.now.Sub(s.touched[key.Folded()]) < justWritten {
		return s.drift[key].since
	}
	return s.drift[key].since.Add(driftAfter)
}
