package registry

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

const sidecarSuffix = "-sidecar-proxy"

// SidecarID is the ID that the agent gives to a service's nested sidecar.
func SidecarID(serviceID string) string { return serviceID + sidecarSuffix }

// NumberedCheckID is the ID that the agent gives to a service's check that has none.
// The check is at index, from 0, in a list of count.
func NumberedCheckID(serviceID string, index, count int) string {
	if count == 1 {
		return "service:" + serviceID
	}
	return fmt.Sprintf("service:%s:%d", serviceID, index+1)
}

// DefinedBy reports whether the definition of an entry makes k: k is that entry, or has an ID that the
// agent gives to the checks or the sidecar of that service.
func (k Key) DefinedBy(entry Key) bool {
	if entry.Kind == KindCheck {
		return k == entry
	}
	if k.Kind == KindService {
		return k.ID == entry.ID || k.ID == SidecarID(entry.ID)
	}
	rest, ofService := strings.CutPrefix(k.ID, NumberedCheckID(entry.ID, 0, 1))
	return ofService && madeSuffix.MatchString(rest)
}

var madeSuffix = regexp.MustCompile(`^(` + sidecarSuffix + `)?(:\d+)?$`)

// UnitKey names all that may have to move together with an entry: a service, the
// services named as its sidecar, and their checks. A node-level check is alone.
// The key is folded. serviceID is that of a check, and is ignored for a service.
func UnitKey(key Key, serviceID string) Key {
	if key.Kind == KindService {
		serviceID = key.ID
	}
	if serviceID == "" {
		return key.Folded()
	}
	id := strings.ToLower(serviceID)
	for id != sidecarSuffix && strings.HasSuffix(id, sidecarSuffix) {
		id = strings.TrimSuffix(id, sidecarSuffix)
	}
	return ServiceKey(id)
}

// Unit is what moves in one request: a service with its checks and its nested
// sidecar, or one check that has no stored service.
type Unit struct {
	Head    *Entry
	Checks  []*Entry // of a service, by ID, maintenance included
	Sidecar *Unit
}

// Entries lists every part of the unit, the head first.
func (u *Unit) Entries() []*Entry {
	all := append([]*Entry{u.Head}, u.Checks...)
	if u.Sidecar != nil {
		all = append(all, u.Sidecar.Entries()...)
	}
	return all
}

// Movable lists the parts that a replay writes: all but maintenance checks.
func (u *Unit) Movable() []*Entry {
	return slices.DeleteFunc(u.Entries(), func(e *Entry) bool { return e.Maintenance })
}

// Map returns a unit of the same shape, with f applied to each part.
func (u *Unit) Map(f func(*Entry) *Entry) *Unit {
	mapped := &Unit{Head: f(u.Head)}
	for _, check := range u.Checks {
		mapped.Checks = append(mapped.Checks, f(check))
	}
	if u.Sidecar != nil {
		mapped.Sidecar = u.Sidecar.Map(f)
	}
	return mapped
}

// NestsUnder reports whether e was registered inside the service parentID.
// An agent that does not record this (marked is false) is assumed to have nested
// any proxy that has the ID and the destination of a nested one.
func (e *Entry) NestsUnder(parentID string, marked bool) bool {
	return e.ID == SidecarID(parentID) && (e.Nested || !marked && e.ProxyFor == parentID)
}

// Units groups the entries, in key order. marked is as for NestsUnder.
func (s Set) Units(marked bool) []*Unit {
	entries := slices.SortedFunc(maps.Values(s), func(a, b *Entry) int { return a.Compare(b.Key) })

	var units []*Unit
	services := map[string]*Unit{}
	for _, e := range entries {
		if service := services[e.ServiceID]; e.Kind == KindCheck && service != nil {
			service.Checks = append(service.Checks, e)
			continue
		}
		u := &Unit{Head: e}
		units = append(units, u)
		if e.Kind == KindService {
			services[e.ID] = u
		}
	}
	nested := map[*Unit]bool{}
	for _, u := range units {
		sidecar := services[SidecarID(u.Head.ID)]
		if u.Head.Kind == KindService && !nested[u] && sidecar != nil &&
			sidecar.Head.NestsUnder(u.Head.ID, marked) && survivesNesting(u, sidecar) {
			u.Sidecar, nested[sidecar] = sidecar, true
		}
	}
	return slices.DeleteFunc(units, func(u *Unit) bool { return nested[u] })
}

// survivesNesting reports whether a nested replay would leave the sidecar as it
// is. The agent fills a nested sidecar's empty checks with defaults, and its
// other empty fields from the parent. Such a sidecar moves on its own: losing
// the tie to its parent is better than altering a live service.
func survivesNesting(parent, sidecar *Unit) bool {
	if len(sidecar.Movable()) < 2 {
		return false
	}
	from, to := parent.Head.serviceFields(), sidecar.Head.serviceFields()
	return !slices.ContainsFunc([]string{"Tags", "Meta", "Address", "Locality"}, func(field string) bool {
		return blank(to[field]) && !blank(from[field])
	})
}
