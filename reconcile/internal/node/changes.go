package node

import (
	"maps"
	"slices"

	"regkeep/registry"
	"regkeep/registry/consul"
)

// This file compares the cache with cheaper sources than a reading, to find the
// units that are worth one.

// HealthChanges returns the units with a check whose status is not the cached one.
// notPassing is the agent's list of the checks that are not passing.
func (c *Cache) HealthChanges(notPassing map[string]consul.Status) (units []registry.Key) {
	listed := make(map[registry.Key]bool, len(notPassing))
	for id, now := range notPassing {
		key := registry.CheckKey(id)
		listed[key.Folded()] = true
		unit := registry.UnitKey(key, now.ServiceID)
		if !slices.ContainsFunc(c.Unit(unit).Checks, func(check *registry.Check) bool { return check.ID == id && check.Status == now.Status }) {
			units = append(units, unit)
		}
	}
	for key, unit := range c.failing {
		if !listed[key] {
			units = append(units, unit)
		}
	}
	return units
}

// CatalogChanges returns the units whose rows of one kind differ from the agent in another
// way than at their last reading.
func (c *Cache) CatalogChanges(catalog *registry.Catalog, kind registry.Kind) []registry.Key {
	changed := map[registry.Key]bool{}
	for _, u := range c.units {
		if u.comparesOtherwise(catalog, kind) {
			changed[u.Key] = true
		}
	}
	for row, unit := range rowsOf(catalog, kind) {
		if _, known := c.leftover[row.Folded()]; !known && !c.Lists(row) {
			changed[unit] = true
		}
	}
	for row, unit := range c.leftover {
		if row.Kind == kind && !catalog.Has(row) {
			changed[unit] = true
		}
	}
	return slices.Collect(maps.Keys(changed))
}

func (u *Unit) comparesOtherwise(catalog *registry.Catalog, kind registry.Kind) bool {
	if kind == registry.KindService {
		return slices.ContainsFunc(u.Services, func(service *registry.Service) bool {
			return compareService(service, catalog) != u.Differences[registry.ServiceKey(service.ID)].Reason
		})
	}
	return slices.ContainsFunc(u.Checks, func(check *registry.Check) bool {
		return compareCheck(check, catalog) != u.Differences[registry.CheckKey(check.ID)].Reason
	})
}

// Accepts reports whether a reading of some units may be taken in. It may not if it
// shows something that only a reading of the whole node can explain.
func (c *Cache) Accepts(o *Observation) bool {
	if c.twins > 0 || o.Local.Reloading || len(o.Local.Broken) > 0 || MembershipIn(o.Catalog) != c.membership {
		return false
	}
	// A check's ID is unique on the node, so it may have left another unit, or be the twin of one there.
	inOtherUnit := func(key registry.Key) bool {
		unit, cached := c.checks[key.Folded()]
		return cached && !o.Covers(unit)
	}
	for key := range o.Local.Files {
		if inOtherUnit(key) || key.Kind == registry.KindService && !o.Local.Agent.Has(key) {
			return false
		}
	}
	return !slices.ContainsFunc(o.Local.Agent.Checks, func(check *registry.Check) bool { return inOtherUnit(registry.CheckKey(check.ID)) })
}
