package reconcile

import (
	"context"
	"fmt"
	"slices"

	"regkeep/reconcile/guard"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
)

// worthRestoring decides on a unit that was lost with the data directory, and
// reports one that should come back but cannot.
func (p *pass) worthRestoring(s *snapshot, u *registry.Unit, records map[registry.Key]intent.Record) bool {
	head, parts := u.Head, u.Entries()
	_, declared := p.Log.Declared.Get(head.Key)
	switch {
	case declared, nomad.Owns(head.Owner()): // their owners see to it
		return false
	case slices.ContainsFunc(parts, func(e *registry.Entry) bool { return p.Rules.Exclude.Match(e.ID) }):
		return false
	case head.NestsUnder(head.ProxyFor, s.self.MarksSidecars()) && s.local.files[registry.ServiceKey(head.ProxyFor)] != nil:
		return false // the owner has registered its parent anew, without it
	case head.Kind == registry.KindCheck && head.ServiceID != "":
		// The owner has registered its service anew, without this check; or the
		// service comes from Consul's configuration, and is there to attach to.
		service := registry.ServiceKey(head.ServiceID)
		if s.local.files[service] != nil || !s.local.agent.Has(service) {
			return false
		}
	}
	if s.local.knows(head.Key) {
		return false
	}
	_, held := p.Log.Held.Get(records[head.Key].Token)
	why := ""
	switch {
	case head.Maintenance: // in any scope: without it, restored services would get traffic
	case !held && !p.Rules.Adopt.Match(head.ID, head.Owner()): // the service decides for its unit
		why = "it is out of scope"
	case head.Kind == registry.KindService && !slices.ContainsFunc(u.Checks, func(c *registry.Entry) bool { return !c.Maintenance }):
		why = "it has no check, and would get traffic even if it is no longer running"
	}
	if why != "" {
		p.record(intent.Event{Action: "not-restored", Kind: string(head.Kind), ID: head.ID, Reason: why})
		p.notice(codeRestore, fmt.Sprintf("%s was lost with the agent's data directory and is not restored, since %s; have its owner register it again", head.Key, why))
	}
	return why == ""
}

// planRestores puts maintenance mode first, so that nothing is served before it.
func (pl *planner) planRestores() {
	lost := slices.Clone(pl.lost)
	slices.SortStableFunc(lost, func(a, b *registry.Unit) int { return boolRank(b.Head.Maintenance) - boolRank(a.Head.Maintenance) })
	for _, u := range lost {
		t := task{actRestore, u.Head.Key}
		if b := pl.setbacks[t]; b.stuck() {
			pl.problem(codeRestore, "%s could not be restored: %v", t.key, b.err)
		}
		var reads []consul.Right
		for _, e := range u.Entries() {
			reads = append(reads, readsOf(e, pl.self)...)
		}
		if reason, _ := pl.rights.missing(reads); reason != "" && pl.current != nil {
			pl.problem(codeRestore, "%s is not restored yet, since it reads the catalog with its token and %s", t.key, reason)
		} else if pl.current != nil && !pl.unguarded && pl.attempt(t) {
			pl.restores = append(pl.restores, step{task: t, unit: u, reason: "the agent lost its data directory"})
		}
	}
}

func boolRank(b bool) int {
	if b {
		return 1
	}
	return 0
}

func (p *pass) restore(ctx context.Context, g *guard.Guard, u *registry.Unit) error {
	if !u.Head.Maintenance {
		if _, err := g.Create(ctx, u); err != nil {
			return needs(err, "registration", writeRule(ownerName(p.snap, u.Head), p.snap.node))
		}
	}
	for _, e := range u.Entries() {
		if !e.Maintenance {
			continue
		}
		if err := p.Consul.Maintain(ctx, g.Token, e); err != nil {
			p.notice(codeRestore, fmt.Sprintf("maintenance mode was lost with the agent's data directory and could not be restored (%s): %v", e.ID, err))
			return err
		}
	}
	return nil
}
