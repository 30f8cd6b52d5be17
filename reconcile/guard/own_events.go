package guard

import (
	"slices"

	"regkeep/registry"
	"regkeep/registry/datadir"
)

// markOwnEvents marks the events that our write caused: at most one for each file.
// An event of ours that could not be read is filled in from the write.
//
// The owner may use our token and even our content. Of two equal events the
// first is marked, which errs on the side of an entry staying registered.
func markOwnEvents(events []datadir.Event, w write) []bool {
	ours := make([]bool, len(events))
	if w.removes != nil {
		marked := map[registry.Key]bool{}
		for i, e := range events {
			if e.Deleted && !marked[e.Key] && w.removes(e) {
				ours[i], marked[e.Key] = true, true
			}
		}
	}
	// The agent writes a service's checks before the service, and our checks are
	// the easier to recognise. So they go first, and say where to look for it: after
	// the check that was marked, or after an earlier one that was not read.
	after := map[string]int{}
	for _, put := range slices.Backward(w.puts) {
		from := 0
		if put.Kind == registry.KindService {
			from = after[put.ID]
		}
		if i := likeliest(events, from, put); i >= 0 {
			earliest := slices.IndexFunc(events[:i], func(e datadir.Event) bool { return e.Key == put.Key && e.Unread() })
			if earliest < 0 {
				earliest = i
			}
			ours[i], after[put.Owner()] = true, max(after[put.Owner()], earliest)
			if events[i].Entry == nil {
				events[i].Entry = put
			}
		}
	}
	return ours
}

// inDoubt reports whether a write that was marked may be the owner's, putting back
// what it had just deleted, or changed under our token. Ours would then be an
// earlier one that could not be read, and to repair would undo the owner's last write.
func inDoubt(events []datadir.Event, ours []bool) bool {
	for i, marked := range events {
		if !ours[i] || marked.Deleted {
			continue
		}
		afterUnread := false
		for _, e := range events[:i] {
			switch {
			case e.Key != marked.Key:
			case e.Unread():
				afterUnread = true
			case afterUnread && (e.Deleted || e.Entry.Token == marked.Entry.Token && !e.Entry.SameDefinition(marked.Entry)):
				return true
			}
		}
	}
	return false
}

// likeliest returns the index of the write that is most like put, or -1.
func likeliest(events []datadir.Event, from int, put *registry.Entry) int {
	var candidates []int
	for i := from; i < len(events); i++ {
		if e := events[i]; e.Key == put.Key && !e.Deleted && (e.Entry == nil || e.Entry.Token == put.Token) {
			candidates = append(candidates, i)
		}
	}
	if len(candidates) == 0 {
		return -1
	}
	return slices.MaxFunc(candidates, func(a, b int) int { return likeness(events[a].Entry, put) - likeness(events[b].Entry, put) })
}

// likeness ranks a stored file by how well it matches put. An unread file ranks above
// one that is known to differ.
func likeness(stored, put *registry.Entry) int {
	switch {
	case stored == nil:
		return 1
	case !stored.SameDefinition(put):
		return 0
	case stored.SentCritical != put.SentCritical:
		return 2
	}
	return 3
}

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
