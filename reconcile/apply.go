package reconcile

import (
	"context"
	"errors"
	"maps"
	"time"

	"golang.org/x/sync/errgroup"

	"regkeep/reconcile/guard"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// stepsPerPass bounds each kind of work, so that a large rotation does not keep
// a frozen check or an orphan waiting for more than about a second.
const stepsPerPass = 256

// apply records a plan in the log, and then carries it out.
func (p *pass) apply(ctx context.Context, pl *plan) {
	// In a fight the pause between writes goes on growing.
	maps.DeleteFunc(p.setbacks, func(t task, _ setback) bool { return !pl.needed[t] && !p.fights[t].on(p.snap.now) })
	moreMoves := len(pl.moves) > stepsPerPass
	for _, steps := range []*[]step{&pl.declares, &pl.restores, &pl.moves, &pl.repairs, &pl.burials} {
		if len(*steps) > stepsPerPass {
			*steps = (*steps)[:stepsPerPass]
			p.wakeAt(p.snap.now)
		}
		for _, s := range *steps {
			p.announce(s)
		}
	}
	if p.in.Cleanup == nil {
		pl.deletes = nil
	}
	for _, o := range pl.deletes {
		p.announce(step{task: task{actDelete, o.key}, reason: string(o.Kind) + ": " + o.Evidence})
	}
	unrecorded := p.flush()

	if p.in.Registration != nil {
		g := newGuard(p.Consul, p.Mirror, p.self, *p.in.Registration, p.report.Reader)
		// Repairs go first, while the reading that justifies them is young.
		p.run(ctx, pl.repairs, parallel, func(s step) error {
			err := writeRows(ctx, p.Consul, g.Token, &p.snap.scene, s.keys)
			p.count(&p.report.Repairs, err)
			return err
		})
		p.run(ctx, pl.declares, 1, func(s step) error { return p.declare(ctx, g, s) })
		p.run(ctx, pl.restores, 1, func(s step) error { return p.restore(ctx, g, s.unit) })
		p.moveAll(ctx, g, pl.moves)
		p.run(ctx, pl.burials, 1, func(s step) error { return p.bury(ctx, g, s) })
	}
	if unrecorded == nil {
		p.collect(ctx, pl.deletes)
	} else {
		for _, o := range pl.deletes {
			p.setbacks.note(task{actDelete, o.key}, *p.in.Cleanup, unrecorded)
		}
	}
	// Only a reading of the catalog shows that a write arrived.
	if len(pl.repairs)+len(pl.declares)+len(pl.restores)+len(pl.moves) > 0 {
		p.confirm = !moreMoves
		p.wakeAt(p.snap.now)
	}
	p.report.Unconfirmed = p.confirm || len(pl.moves) > 0
}

// announce records a step before it is taken. A retry is the same action, and is
// not recorded again.
func (p *pass) announce(s step) {
	if s.action == actMove {
		p.watchdog.expect(s.unit)
	}
	if s.declaration != nil {
		p.intend(*s.declaration)
	}
	if p.setbacks[s.task].err != nil {
		return
	}
	event := intent.Event{Action: string(s.action), Kind: string(s.key.Kind), ID: s.key.ID, Reason: s.reason}
	if s.action != actDelete {
		event.Token = p.in.Registration.Fingerprint()
	}
	p.record(event)
}

// run takes steps, some at a time, and notes how each went.
func (p *pass) run(ctx context.Context, steps []step, atOnce int, do func(step) error) {
	if len(steps) == 0 {
		return
	}
	token := *p.in.Registration
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	forEach(ctx, steps, atOnce, func(s step) {
		err := do(s)
		p.mu.Lock()
		defer p.mu.Unlock()
		if errors.Is(err, secret.ErrDead) {
			p.report.Dead = append(p.report.Dead, token)
			giveUp()
		}
		if err == nil && s.fought {
			p.fights.note(s.task, time.Now())
		}
		if err == nil && s.action != actRepair && s.action != actRegister {
			delete(p.setbacks, s.task)
		} else if p.setbacks.note(s.task, token, err) {
			p.recordFailure(s.task, err.Error())
		}
	})
}

func (r *Reconciler) recordFailure(t task, reason string) {
	r.Log.Append(intent.Event{Action: string(t.action) + "-failed", Kind: string(t.key.Kind), ID: t.key.ID, Reason: reason})
	r.Logger.Warn("action failed", "action", t.action, "kind", t.key.Kind, "id", t.key.ID, "error", reason)
}

func (p *pass) count(counter *int, err error) {
	if err == nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		*counter++
	}
}

func (r *Reconciler) touch(at time.Time, keys ...registry.Key) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, key := range keys {
		r.touched[key.Folded()] = at
	}
}

// bury clears one tombstone, or what an interrupted clearing left.
func (p *pass) bury(ctx context.Context, g *guard.Guard, s step) error {
	if s.action == actDeregister {
		files, err := p.Mirror.Read()
		if e := files.Entries[s.key]; err != nil || e == nil || e.Name != registry.TombstoneName {
			return err
		}
		return p.Consul.Deregister(ctx, g.Token, s.key)
	}
	err := clearTombstone(ctx, p.Consul, g, p.snap.local, s.key, p.snap.tombstones[s.key].Checks)
	p.noteRace(s.key, err)
	// The flood in the agent's log is a nuisance, not worth trying for ever.
	if err == nil || lasting(err) || p.setbacks[s.task].stuck() {
		p.Log.Tombstones.Delete(s.key)
	}
	return err
}

// collect removes orphans, and records what became of them.
func (p *pass) collect(ctx context.Context, orphans []*Orphan) {
	if len(orphans) == 0 {
		return
	}
	registration := p.in.Cleanup
	if p.in.Registration != nil && !p.in.Registration.IsZero() {
		registration = p.in.Registration
	}
	newCollector(p.Consul, *registration, *p.in.Cleanup, parallel).remove(ctx, (*passSource)(p), orphans)
	now := time.Now()
	for _, o := range orphans {
		t := task{actDelete, o.key}
		if o.Result != Planned {
			p.touch(now, o.key)
			for _, id := range o.checkIDs {
				p.touch(now, registry.CheckKey(id))
			}
		}
		switch o.Result {
		case Removed, CameBack:
			p.ledger.deleted(o, now)
			p.agentToken.removed(p.snap, o)
			if p.self.KeepsTombstones() && !registration.IsZero() && p.Mirror != nil {
				p.Log.Tombstones.Put(o.key, intent.Tombstone{Checks: o.checkIDs, Since: now})
			}
		case Kept:
			p.record(intent.Event{Action: "keep", Kind: string(o.key.Kind), ID: o.key.ID, Reason: o.Detail})
		case Failed:
			if errors.Is(o.err, secret.ErrDead) {
				p.report.Dead = append(p.report.Dead, *p.in.Cleanup, *registration)
			}
			if p.setbacks.note(t, *p.in.Cleanup, o.err) {
				p.recordFailure(t, o.Detail)
			}
		}
	}
	p.wakeAt(now)
}

// passSource gives the collector further readings of the local agent.
type passSource pass

func (p *passSource) again(ctx context.Context) (*scene, []claim, error) {
	s := p.snap.scene
	if err := p.reader.read(ctx, p.report.Reader, p.self, &s); err != nil {
		return nil, nil, err
	}
	claims, _ := judge(&s, p.Rules)
	return &s, claims, nil
}

func (p *passSource) readCatalog(ctx context.Context) (*registry.Catalog, error) {
	return p.catalog.Refresh(ctx)
}

// forEach calls f on the items in order, some at a time, until ctx ends.
func forEach[T any](ctx context.Context, items []T, atOnce int, f func(T)) {
	var group errgroup.Group
	group.SetLimit(atOnce)
	for _, item := range items {
		group.Go(func() error {
			if ctx.Err() == nil {
				f(item)
			}
			return nil
		})
	}
	_ = group.Wait()
}
