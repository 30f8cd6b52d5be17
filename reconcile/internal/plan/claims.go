package plan

import (
	"cmp"
	"slices"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/problem"
)

// An ID belongs to one name: the one from which the agent has accepted it. So one team's
// file cannot displace another's service, nor keep it from being registered, moved or removed.

// turn orders the claims to an ID that no name owns yet. Within a turn, the first in the settings goes first.
type turn int

const (
	untried     turn = iota
	unsendable       // its name has no token, or the agent has refused it before
	refusedLast      // another claim gets the next attempt
)

type claim struct {
	declaration
	turn turn
}

func (in NodeInput) turnOf(d declaration, facts *Facts) turn {
	applied := in.Applied[d.Key]
	refused := applied.Pending && facts.Retries.Of(task.Task{Action: task.Register, Key: d.Key}).Stuck()
	switch {
	case refused && RoleOf(applied) == d.role:
		return refusedLast
	case refused && applied.SentEarlier(d.Body), facts.Policy.Token(d.role) == nil:
		return unsendable
	}
	return untried
}

// settleClaims adds each declaration in the files that takes no ID from another name.
func (f *inForce) settleClaims(in NodeInput, facts *Facts) {
	owners := map[registry.Key]declaration{}
	for key, d := range f.wanted {
		for _, accepted := range in.Applied[key].Accepted() {
			owners[accepted.Folded()] = d
		}
	}
	var claims []claim
	for _, dir := range in.Directories {
		for _, item := range dir.Items {
			d := declaration{item, dir.Role}
			claims = append(claims, claim{d, in.turnOf(d, facts)})
		}
	}
	slices.SortStableFunc(claims, func(a, b claim) int { return cmp.Compare(a.turn, b.turn) })

	// chosen has the IDs of the claims that are about to be sent.
	chosen := map[registry.Key]declaration{}
	for _, c := range claims {
		key, rival, taken := c.takenIn(owners)
		if !taken {
			key, rival, taken = c.takenIn(chosen)
			// A refused claim goes on being tried at its own slow pace, unless the other has its very key.
			taken = taken && (c.turn == untried || rival.Key == c.Key)
		}
		if taken {
			f.problem(c.role, problem.ServicesDir,
				"%s in %s is not applied, since %s is declared for the %s token too, in %s; give it another ID",
				c.Key, c.File, key, rival.role, rival.File)
			continue
		}
		if missing, _ := facts.Rights.Missing(c.role, in.rightsToTakeOver(c.declaration)); missing != "" {
			f.problem(c.role, problem.ServicesDir, "%s in %s is not applied, since the %s token has registered that ID, and %s",
				c.Key, c.File, RoleOf(in.Applied[c.Key]), missing)
			continue
		}
		f.wanted[c.Key] = c.declaration
		for _, key := range c.Keys() {
			chosen[key.Folded()] = c.declaration
		}
	}
}

// takenIn looks for an ID of the declaration that another name has.
func (d declaration) takenIn(ids map[registry.Key]declaration) (key registry.Key, by declaration, taken bool) {
	for _, key := range d.Keys() {
		if other, has := ids[key.Folded()]; has && other.role != d.role {
			return key, other, true
		}
	}
	return registry.Key{}, declaration{}, false
}

// rightsToTakeOver lists what a name needs to register over a declaration that another has
// withdrawn. If it lacks any, that declaration is deregistered like any other that is gone.
func (in NodeInput) rightsToTakeOver(d declaration) (rights []consul.Right) {
	applied, known := in.Applied[d.Key]
	if !known || RoleOf(applied) == d.role || len(applied.Accepted()) == 0 {
		return nil
	}
	names := []string{node.ServiceName(in.Seen.Local.Agent, d.Key)}
	if d.Kind == registry.KindService {
		names = append(names, d.Name())
	}
	for _, name := range names {
		if name != "" {
			rights = append(rights, consul.WriteOn(name))
		}
	}
	if d.IsNodeCheck() {
		rights = append(rights, consul.Right{Resource: "node", Segment: in.Seen.Node, Access: "write"})
	}
	return rights
}
