package servers

import (
	"fmt"
)

// sweep decides which objects can be deleted. It asks no server.
type sweep struct {
	all        objects // whatever the servers have, as it will be after the plan's other changes
	candidates objects
	// leaving has the candidates that are the named nodes' way to their tokens. Each of them stays while
	// another of the same node has living leases, since the node's daemon needs them all.
	leaving objects
	// revoke lets those of leaving that are one node's own go with their leases.
	revoke bool
}

// kept returns the candidates that must stay, each with a reason that can follow "since".
func (s sweep) kept() map[ref]string {
	kept, inOrder := map[ref]string{}, s.candidates.sorted()
	busy := map[string]*object{}
	for _, o := range inOrder {
		if o.alive == 0 || s.revokes(o) {
			continue
		}
		kept[o.ref] = "it has " + o.living()
		if s.leaving[o.ref] != nil {
			busy[o.node] = o
		}
	}
	for _, o := range s.leaving {
		// An auth method takes its logins with it, and so their leases.
		cause, isNeeded := busy[o.node], o.node != "" || o.kind.admits() || o.kind == authMount
		if cause != nil && isNeeded && kept[o.ref] == "" {
			kept[o.ref] = cause.title() + " has " + cause.living()
		}
	}

	users := map[ref][]*object{}
	for _, user := range s.all.sorted() {
		for _, used := range user.uses {
			users[used] = append(users[used], user)
		}
	}
	for grew := true; grew; {
		grew = false
		for _, o := range inOrder {
			for _, user := range users[o.ref] {
				if kept[o.ref] == "" && s.stays(user, kept) {
					kept[o.ref], grew = user.title()+" uses it", true
				}
			}
		}
	}
	return kept
}

func (s sweep) revokes(o *object) bool { return s.revoke && o.node != "" && s.leaving[o.ref] != nil }

func (s sweep) stays(o *object, kept map[ref]string) bool {
	if issuer := s.candidates[o.issuer]; issuer != nil && s.revokes(issuer) {
		o = issuer
	}
	return s.candidates[o.ref] == nil || kept[o.ref] != ""
}

func (o *object) living() string {
	what := "lease"
	if o.kind == consulRole {
		what = "login"
	}
	if o.alive == 1 {
		return "a living " + what
	}
	return fmt.Sprintf("%d living %ss", o.alive, what)
}
