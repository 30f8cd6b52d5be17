package guard

import (
	"regkeep/registry"
	"regkeep/registry/datadir"
)

// With central service configuration the agent repeats the latest registration of
// a proxy a moment later. Such an echo must not pass for the owner's last word.

func (r *race) ofProxy(e *registry.Entry) bool {
	if e == nil {
		return false
	}
	service := r.have[registry.ServiceKey(e.Owner())]
	return service != nil && service.Mesh
}

// echo recognises a repeat of a write that was read.
func (r *race) echo(e datadir.Event) bool {
	last := r.have[e.Key]
	return !e.Deleted && e.Entry != nil && r.ofProxy(last) && last.Token == e.Entry.Token && last.SameDefinition(e.Entry)
}

func (r *race) count(e datadir.Event, ours bool) {
	switch {
	case !ours:
		r.surplus[e.Key]++
	case !e.Deleted:
		r.surplus[e.Key]--
	}
}

// unreadOfOurs lists the files whose unread write may be our own, replaced by its
// echo, which was then struck in its place. Had the owner made it, there would be
// one write more, though only once the echo has come: the list is true after a pause.
func (r *race) unreadOfOurs() (keys []registry.Key) {
	for key, overwritten := range r.unread {
		if overwritten && r.Echoes && r.ofProxy(r.have[key]) && r.surplus[key] <= 0 {
			keys = append(keys, key)
		}
	}
	return keys
}
