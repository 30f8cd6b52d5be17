package servers

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	"regkeep/agent/setup"
	"regkeep/tokens/problem"
)

// foundOfWanted returns setup's objects that have a wanted name.
func (r *run) foundOfWanted() objects {
	set := objects{}
	for id, wanted := range r.wanted {
		if found := r.found[id]; found != nil && whyTaken(found, wanted) == "" {
			set.add(found)
		}
	}
	return set
}

// beneath returns setup's roles and Consul policies that the objects lead to, but that are not wanted.
func (r *run) beneath(from objects) objects {
	set := objects{}
	for next := from.sorted(); len(next) > 0; next = next[1:] {
		for _, id := range next[0].uses {
			if used := r.found[id]; used != nil && set[id] == nil && r.isDropped(used) {
				set.add(used)
				next = append(next, used)
			}
		}
	}
	return set
}

// isDropped leaves out logins and tokens. Nothing shows whether those are in use, and other settings for
// the same node may want them.
func (r *run) isDropped(o *object) bool {
	return o.ours && r.wanted[o.ref] == nil && (o.kind == vaultRole || o.kind == consulPolicy)
}

// dropped is beneath, with the named nodes' roles and Consul policies that nothing leads to any more.
// It leaves those out if Vault was not asked, since one of its roles may use such a policy.
func (r *run) dropped(from objects) objects {
	set, named := r.beneath(from), map[string]bool{}
	if r.vault == nil {
		return set
	}
	for _, node := range r.Nodes {
		named[node] = true
	}
	for _, o := range r.found {
		if named[o.node] && r.isDropped(o) {
			set.add(o)
		}
	}
	return set
}

// leaving returns what the settings give the named nodes, and the steps for what setup may not take.
func (r *run) leaving() (set objects, left []*step) {
	used := map[ref]bool{}
	for _, wanted := range r.wanted {
		for _, id := range wanted.uses {
			used[id] = true
		}
	}
	set = objects{}
	for _, wanted := range r.wanted.sorted() {
		found := r.found[wanted.ref]
		if found == nil {
			continue
		}
		switch taken := whyTaken(found, wanted); {
		case taken != "" && (wanted.node == "" || found.ours): // it is not these nodes' at all
		case taken != "":
			left = append(left, &step{Change: change(setup.Leave, wanted, taken+"; delete it by hand")})
		case wanted.node == "" && wanted.kind.admits() && !used[wanted.ref] && !r.RemoveShared:
			r.note(fmt.Sprintf("Other nodes may log in through %s, so it stays. If these are the last, add -shared.",
				wanted.title()))
		default:
			found.node, found.label = wanted.node, wanted.label
			set.add(found)
		}
	}
	set.add(r.beneath(set).sorted()...)
	return set, left
}

// planRemoval deletes the logins first, so that no lease is made meanwhile.
func (r *run) planRemoval(ctx context.Context) ([]*step, error) {
	if err := r.findEverything(ctx); err != nil {
		return nil, err
	}
	for _, e := range r.model.Engines {
		// Vault does not show which token an engine has.
		if id := (ref{engine, e.Mount}); r.found[id] != nil {
			r.found[id].uses = r.wanted[id].uses
		}
	}
	leaving, steps := r.leaving()
	candidates := r.dropped(leaving)
	candidates.add(leaving.sorted()...)
	if err := r.countAlive(ctx, candidates); err != nil {
		return nil, err
	}
	kept := sweep{all: r.found, candidates: candidates, leaving: leaving, revoke: r.Force}.kept()
	var staying []string
	held, leased := map[string]bool{}, false
	for _, o := range slices.Backward(candidates.sorted()) {
		switch why, stays := kept[o.ref]; {
		case !stays:
			steps = append(steps, r.delete(o, ""))
		case o.node != "" && leaving[o.ref] != nil:
			steps = append(steps, &step{Change: change(setup.Leave, o, why)})
			held[o.node], leased = true, leased || o.alive > 0
		default:
			staying = append(staying, fmt.Sprintf("T%s stays, since %s.", o.title()[1:], why))
		}
	}
	r.noteSome(staying)
	if leased && !r.Force {
		r.note("A node with living leases may still have services on them. Run regkeep setup node -remove there, " +
			"and this again when the leases have ended. With -force, they are revoked now.")
	}
	stays := func(role ref) bool { return candidates[role] == nil || kept[role] != "" }
	secretIDs, err := r.planSecretIDRemoval(ctx, stays)
	if err != nil {
		return nil, err
	}
	r.noteUnknown(candidates, secretIDs)
	return slices.Concat(secretIDs, steps, r.planFolderRemoval(held)), nil
}

// noteUnknown names the nodes that have nothing to remove, since such a name may be misspelt.
func (r *run) noteUnknown(candidates objects, secretIDs []*step) {
	if !slices.ContainsFunc(r.wanted.sorted(), func(o *object) bool { return o.node != "" }) && r.RemoveShared {
		return // these nodes have only what they share
	}
	known := map[string]bool{}
	for _, o := range candidates {
		known[o.node] = true
	}
	for _, s := range secretIDs {
		known[s.Name] = true
	}
	unknown := slices.DeleteFunc(slices.Clone(r.Nodes), func(node string) bool { return known[node] })
	if len(unknown) > 0 {
		r.note("Setup knows no node " + problem.Some(unknown) + ": the servers have nothing that it made for that name. " +
			"Check the spelling, unless it was removed before.")
	}
}

// delete revokes what a role has given out. Without that, its tokens would outlive it.
func (r *run) delete(o *object, detail string) *step {
	var requests []request
	s := &step{writesConsul: !o.kind.inVault()}
	if o.kind.inVault() {
		s.needs = toDelete(o)
	}
	if o.alive > 0 {
		detail = "revokes " + o.living()
		requests = r.revocations(o)
	}
	s.Change = change(setup.Delete, o, detail)
	requests = append(requests, remove(o.path))
	s.do = func(ctx context.Context) error {
		for _, next := range requests {
			// A login may have ended by itself.
			_, err := r.apiOf(o.kind).send(ctx, next)
			if err != nil && !hasStatus(err, http.StatusNotFound) && !says(err, "Cannot find token") {
				return err
			}
		}
		return nil
	}
	return s
}

// revocationPath covers no role with a longer name, since Vault adds a slash to it.
func revocationPath(role ref) string { return "sys/leases/revoke-prefix/" + credsOf(role) }

func (r *run) revocations(role *object) (requests []request) {
	if role.kind == vaultRole {
		return []request{put(revocationPath(role.ref), struct {
			Sync bool `json:"sync"`
		}{true})}
	}
	for _, token := range r.found {
		if token.issuer == role.ref {
			requests = append(requests, remove(token.path))
		}
	}
	return requests
}
