package orphan

import (
	"context"
	"errors"
	"slices"
	"time"

	"regkeep/reconcile/internal/apply"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// TokensChanged allows an attempt at once where the last one failed under another token.
func (c *Cleaner) TokensChanged() {
	c.retries.UseToken(func(t task.Task, _ secret.Token) *secret.Token {
		if t.Action == task.Delete {
			return c.facts.Cleanup
		}
		return c.facts.Policy.Token(registry.RegistrationRole)
	})
}

// Apply carries out a plan, and sets its orphans' results. It does nothing unless the plan's
// reading came from the leader, and deletes nothing unless flush has written the log. It returns
// the tokens that may be dead, and when the whole node should be read again, or zero for never.
func (c *Cleaner) Apply(ctx context.Context, a apply.Applier, p Plan, flush func() error) ([]secret.Token, time.Time) {
	if !p.seen.FromLeader() {
		return nil, time.Now()
	}
	dead := c.write(ctx, a, p, flush)
	unfinished := slices.ContainsFunc(p.deletes, func(o *Orphan) bool { return o.Result != Removed })
	switch {
	case unfinished || len(c.retries[registry.Key{}]) > 0 || len(p.tombstones) == clearsAtOnce:
		return dead, time.Now()
	case len(p.deletes) > 0 && c.facts.Self.KeepsTombstones():
		return dead, time.Now().Add(scope.ShortGrace(c.facts.Policy.Rules) + clearLater)
	}
	return dead, time.Time{}
}

func (c *Cleaner) write(ctx context.Context, a apply.Applier, p Plan, flush func() error) (dead []secret.Token) {
	cleanup := c.facts.Cleanup
	takeRecordBack := map[*Orphan]func(){}
	for _, o := range p.deletes {
		c.announce(a, o.deleteTask(), string(o.Kind)+": "+o.Evidence, "", "")
		d := record(o, p.seen.Local, c.facts.Self.MarksSidecars())
		d.Role = c.facts.Policy.RoleOf(o.key, p.seen.Local.Files[o.key])
		d.NoteNames(c.facts.Policy.Held)
		takeRecordBack[o] = c.log.Deleted.Keep(o.key.Folded())
		c.log.NoteDeleted(d)
	}
	for _, one := range p.tombstones {
		c.announce(a, one.Task, one.reason, one.token.Fingerprint(), registry.RegistrationRole)
	}
	unrecorded := flush()
	dead = c.clearTombstones(ctx, a, p)
	if len(p.deletes) == 0 || cleanup == nil {
		return dead
	}
	if unrecorded != nil {
		for _, o := range p.deletes {
			c.retries.Note(o.deleteTask(), *cleanup, unrecorded)
			takeRecordBack[o]()
		}
		return dead
	}
	writers := func(seen *node.Observation, key registry.Key) plan.Writer { return c.writerFor(seen, key, *cleanup) }
	newDeleter(a.Consul, writers, *cleanup, observe.Parallel).remove(ctx, localSource{c, p}, p.deletes)
	for _, o := range p.deletes {
		c.noteResult(a, o, *cleanup)
		if o.Result == Kept {
			takeRecordBack[o]()
		}
		if errors.Is(o.err, secret.ErrDead) {
			dead = append(dead, *cleanup, writers(p.seen, o.key).Token)
		}
	}
	c.log.ForgetDeleted()
	return dead
}

// writerFor returns the token of an entry's name, or else the registration or the cleanup token.
func (c *Cleaner) writerFor(seen *node.Observation, key registry.Key, cleanup secret.Token) plan.Writer {
	for _, role := range []string{c.facts.Policy.RoleOf(key, seen.Local.Files[key]), registry.RegistrationRole} {
		if token := c.facts.Policy.Token(role); token != nil && !token.IsZero() {
			return plan.Writer{Role: role, Token: *token}
		}
	}
	return plan.Writer{Role: registry.CleanupRole, Token: cleanup}
}

// announce does not record a retry again.
func (c *Cleaner) announce(a apply.Applier, t task.Task, reason string, token secret.Fingerprint, role string) {
	if c.retries.Of(t).Err == nil {
		a.History.Announce(t, reason, token, role)
	}
}

func (c *Cleaner) noteResult(a apply.Applier, o *Orphan, cleanup secret.Token) {
	now := time.Now()
	if o.Result != Planned {
		c.facts.Writes.Note(now, o.key)
		for _, id := range o.checkIDs {
			c.facts.Writes.Note(now, registry.CheckKey(id))
		}
	}
	switch t := o.deleteTask(); o.Result {
	case Removed, CameBack:
		c.tracker.deleted(o, now)
		if d, recorded := c.log.Deleted.Get(o.key.Folded()); recorded && len(d.Files) > 0 {
			d.Finished = true
			c.log.Deleted.Put(o.key.Folded(), d)
		}
		switch keepsTombstones := c.facts.Self.KeepsTombstones(); {
		case keepsTombstones && o.key.Kind == registry.KindCheck && isMaintenance(o.key.ID): // see clearTombstone
		case keepsTombstones && !cleanup.IsZero() && c.facts.Policy.Has(registry.RegistrationRole) && a.Mirror != nil:
			c.log.Tombstones.Put(o.key, intent.Tombstone{Checks: o.checkIDs, Since: now})
		case !keepsTombstones && o.Kind == CatalogOnly && c.departed[o.key.Folded()]:
			c.agentToken.finished(o.key, now)
		}
	case Kept:
		a.Add("keep", o.key, o.Detail)
	case Failed:
		if c.retries.Note(t, cleanup, o.err) {
			a.Failed(t, "", o.err)
		}
	}
}

// localSource gives the deleter further readings of the local agent.
type localSource struct {
	*Cleaner
	plan Plan
}

func (l localSource) again(ctx context.Context) (*node.Observation, []Evidence, error) {
	seen, err := l.observer.AgentAgain(ctx, l.plan.seen)
	if err != nil {
		return nil, nil, err
	}
	evidence, _ := Find(seen, l.facts.Policy.Rules, nil)
	return seen, evidence, nil
}

func (l localSource) readCatalog(ctx context.Context) (*registry.Catalog, error) {
	var keys []registry.Key
	for _, o := range l.plan.deletes {
		keys = append(keys, o.key)
	}
	return l.observer.ConsistentCatalog(ctx, observe.Select(keys))
}
