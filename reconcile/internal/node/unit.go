package node

import (
	"slices"
	"strings"
	"time"

	"regkeep/registry"
)

// Unit is what the last reading showed of one unit. It is never changed once it is in the Cache.
type Unit struct {
	Key      registry.Key
	ReadAt   time.Time
	Files    []*registry.Entry
	Services []*registry.Service // at the agent
	Checks   []*registry.Check   // at the agent
	// Differences is by the agent's spelling of each ID.
	Differences map[registry.Key]Difference
	// Rows has the catalog's row of each check that is not passing there or at the agent, likewise.
	Rows map[registry.Key]*registry.Check
}

// Stored returns the files as a set.
func (u *Unit) Stored() registry.Set {
	set := make(registry.Set, len(u.Files))
	for _, e := range u.Files {
		set[e.Key] = e
	}
	return set
}

// File returns nil for an entry without a file.
func (u *Unit) File(key registry.Key) *registry.Entry {
	return find(u.Files, func(e *registry.Entry) bool { return e.Key == key })
}

// hasOtherStatus reports whether the agent lists a check with another status than in an earlier reading.
func (u *Unit) hasOtherStatus(key registry.Key, earlier *Unit) bool {
	isIt := func(check *registry.Check) bool { return registry.CheckKey(check.ID) == key }
	now, before := find(u.Checks, isIt), find(earlier.Checks, isIt)
	return now != nil && before != nil && now.Status != before.Status
}

// checkKeys lists the folded keys of the checks that the agent lists or has a file for.
func (u *Unit) checkKeys() (keys []registry.Key) {
	for _, check := range u.Checks {
		keys = append(keys, registry.CheckKey(check.ID).Folded())
	}
	for _, e := range u.Files {
		if e.Kind == registry.KindCheck {
			keys = append(keys, e.Folded())
		}
	}
	return keys
}

func find[T any](list []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(list, match); i >= 0 {
		return list[i]
	}
	return nil
}

func (u *Unit) keepRow(check *registry.Check, catalog *registry.Catalog) {
	if catalog == nil {
		return
	}
	row := catalog.Check(check.ID)
	if row == nil || !strings.EqualFold(row.ServiceID, check.ServiceID) {
		return
	}
	if row.Status != registry.Passing || check.Status != registry.Passing {
		if u.Rows == nil {
			u.Rows = map[registry.Key]*registry.Check{}
		}
		u.Rows[registry.CheckKey(check.ID)] = row
	}
}

// split sorts a reading by unit.
func split(o *Observation) map[registry.Key]*Unit {
	units := map[registry.Key]*Unit{}
	differences := o.Differences()
	unitOf := func(unit, entry registry.Key) *Unit {
		if units[unit] == nil {
			units[unit] = &Unit{Key: unit, ReadAt: o.Now}
		}
		u := units[unit]
		if difference, differs := differences[entry]; differs {
			if u.Differences == nil {
				u.Differences = map[registry.Key]Difference{}
			}
			u.Differences[entry] = difference
		}
		return u
	}
	for _, service := range o.Local.Agent.Services {
		u := unitOf(UnitOfService(service.ID), registry.ServiceKey(service.ID))
		u.Services = append(u.Services, service)
	}
	for _, check := range o.Local.Agent.Checks {
		u := unitOf(UnitOfCheck(check), registry.CheckKey(check.ID))
		u.Checks = append(u.Checks, check)
		u.keepRow(check, o.Catalog)
	}
	for _, e := range o.Local.Files {
		u := unitOf(UnitOfFile(e), registry.Key{})
		u.Files = append(u.Files, e)
	}
	return units
}
