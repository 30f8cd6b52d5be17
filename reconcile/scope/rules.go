package scope

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"regkeep/registry"
)

// Default graces, for a zero Rules.Grace.
const (
	shortGrace = 5 * time.Second
	longGrace  = 30 * time.Second
)

// Rules are the operator's choices.
type Rules struct {
	Adopt, Exclude Globs
	Grace          time.Duration
	MaxDeletes     int
	IncludeLost    bool
}

// ShortGrace is how long the agent must be without an entry before it counts as gone.
func ShortGrace(r Rules) time.Duration { return cmp.Or(max(r.Grace, 0), shortGrace) }

// LongGrace is how long evidence must hold against an entry that the agent may still have.
func LongGrace(r Rules) time.Duration { return cmp.Or(max(r.Grace, 0), longGrace) }

// Globs are patterns in which "*" matches any characters, slashes too. They
// ignore letter case, as the catalog does.
type Globs []string

// Match reports whether any pattern matches any of the IDs that are not empty.
func (g Globs) Match(ids ...string) bool {
	return slices.ContainsFunc(g, func(pattern string) bool {
		return slices.ContainsFunc(ids, func(id string) bool {
			return id != "" && matchGlob(strings.ToLower(pattern), strings.ToLower(id))
		})
	})
}

func matchGlob(pattern, id string) bool {
	parts := strings.Split(pattern, "*")
	if len(parts) == 1 {
		return pattern == id
	}
	rest, ok := strings.CutPrefix(id, parts[0])
	for _, part := range parts[1 : len(parts)-1] {
		if ok {
			_, rest, ok = strings.Cut(rest, part)
		}
	}
	return ok && strings.HasSuffix(rest, parts[len(parts)-1])
}

// Protects reports whether deleting an entry would touch anything excluded: the
// entry, its service, or what would go with it.
func Protects(r Rules, key registry.Key, views ...*registry.View) bool {
	if len(r.Exclude) == 0 {
		return false
	}
	ids := []string{key.ID}
	for _, view := range views {
		if key.Kind == registry.KindCheck {
			if check := view.Check(key.ID); check != nil {
				ids = append(ids, check.ServiceID)
			}
			continue
		}
		for _, id := range []string{key.ID, registry.SidecarID(key.ID)} {
			if service := view.Service(id); service != nil {
				ids = append(ids, id, service.Proxy.DestinationServiceID)
			}
			for _, check := range view.ChecksOf(id) {
				ids = append(ids, check.ID)
			}
		}
	}
	return r.Exclude.Match(ids...)
}
