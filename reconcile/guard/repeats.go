package guard

import (
	"regkeep/registry"
	"regkeep/registry/datadir"
)

// With central service configuration the agent repeats the latest registration of
// a proxy a moment later. Such a repeat must not be taken for a write of the owner's.

func (r *race) ofProxy(e *registry.Entry) bool {
	if e == nil {
		return false
	}
	service := r.have[registry.ServiceKey(e.Owner())]
	return service != nil && service.Mesh
}

// isAgentRepeat reports whether an event repeats the last write that was read of a proxy.
func (r *race) isAgentRepeat(e datadir.Event) bool {
	last := r.have[e.Key]
	return !e.Deleted && e.Entry != nil && r.ofProxy(last) && last.Token == e.Entry.Token && last.SameDefinition(e.Entry)
}

// countSurplus updates r.surplus for one event.
func (r *race) countSurplus(e datadir.Event, ours bool) {
	switch {
	case !ours:
		r.surplus[e.Key]++
	case !e.Deleted:
		r.surplus[e.Key]--
	}
}

// unreadOfOurs lists the files whose unread write may be our own, replaced by the
// agent's repeat, which was then marked as ours instead. Had the owner made it, there
// would be one write more. That shows only once the repeat has come, so the list can
// be relied on only after a pause.
func (r *race) unreadOfOurs() (keys []registry.Key) {
	for key, overwritten := range r.unread {
		if overwritten && r.Echoes && r.ofProxy(r.have[key]) && r.surplus[key] <= 0 {
			keys = append(keys, key)
		}
	}
	return keys
}
