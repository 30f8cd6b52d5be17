package apply

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"regkeep/reconcile/guard"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// tagsFor is how long a reading of overridden tags may be used for replays.
const tagsFor = 250 * time.Millisecond

// mover carries out one batch of moves.
type mover struct {
	Applier
	steps []plan.Step

	tagsMu    sync.Mutex
	tags      *registry.Catalog
	tagsRead  time.Time
	tagsToken secret.Token // another may see other rows
}

// move replays a unit, if its files are still those that it was planned from.
func (m *mover) move(ctx context.Context, o *Outcome) (err error) {
	defer func() { err = report.Needs(err, o.Role, m.rulesFor(o.Put)) }()
	head := o.Put.Head
	if o.Action == task.Deregister {
		return m.removeSidecar(ctx, o)
	}
	if err := m.confirmHeld(ctx, o.Step); err != nil {
		return err
	}
	if err := m.confirmUnchanged(o.Stored); err != nil {
		return err
	}
	put, err := m.withCatalogTags(ctx, o.Step)
	if err != nil {
		return err
	}
	m.Watchdog.BeforeMove(put) // again: a heartbeat may have come since the batch was recorded
	o.Raced, err = m.Guard(o.Token).Replay(ctx, o.Stored, put)
	m.Watchdog.AfterMove(put, o.Raced || errors.Is(err, guard.ErrChanged), err)
	m.NoteRace(head.Key, err)
	if err != nil {
		return err
	}
	for _, e := range put.Entries() {
		o.Written = append(o.Written, e.Key)
	}
	if o.Reverts {
		m.Notices.Add(problem.New(problem.Scope, "%s was changed under a token that had been withdrawn, and is "+
			"put back as it was; if its owner made the change, have it register again under another token", head.Key))
	}
	if o.Raced {
		m.noteYield(head.Key)
	} else if head.Kind == registry.KindCheck {
		m.mendOutput(ctx, o.Step)
	}
	return nil
}

// NoteLate records how the race of a write ended that the agent carried out after its time-out.
func (a Applier) NoteLate(key registry.Key, raced bool, err error) {
	a.NoteRace(key, err)
	if raced && err == nil {
		a.noteYield(key)
	}
}

// noteYield records that an entry's owner wrote during a move.
func (a Applier) noteYield(key registry.Key) {
	a.Add(task.Yield, key, "its owner wrote during the move, and the owner's write stands")
}

// removeSidecar deregisters a sidecar, on the agent's own word that its parent is gone.
func (m *mover) removeSidecar(ctx context.Context, o *Outcome) error {
	held, err := m.Consul.Holds(ctx, m.Reader, o.Put.Head.ProxyFor)
	if err != nil {
		return err
	}
	if held {
		return errors.New("the agent holds its parent after all")
	}
	o.Raced, err = m.Guard(o.Token).RemoveSidecar(ctx, o.Put)
	m.NoteRace(o.Key, err)
	return err
}

// confirmHeld fails if a move would carry an entry that the agent has a file for and does not hold.
// The replay would register it. What the last reading did not list is asked for with the move's own
// token, which may see all that it may write.
func (m *mover) confirmHeld(ctx context.Context, s plan.Step) error {
	unlisted := slices.DeleteFunc(s.Put.Entries(), func(e *registry.Entry) bool { return m.Cache.Lists(e.Key) })
	if len(unlisted) == 0 {
		return nil
	}
	agent, err := m.Consul.AgentViewOf(ctx, s.Token, observe.Select([]registry.Key{s.Unit}))
	if err != nil {
		return err
	}
	for _, e := range unlisted {
		if agent.Has(e.Key) {
			continue
		}
		if e.Kind == registry.KindService { // this tells of a right that is missing
			_, err = m.Consul.Holds(ctx, s.Token, e.ID)
		}
		return cmp.Or(err, fmt.Errorf("the agent has a file for %s, but does not list it", e.Key))
	}
	return nil
}

// confirmUnchanged fails if a service's file is not what the agent runs, as after a backup was
// restored. A replay would change the service.
func (m *mover) confirmUnchanged(u *registry.Unit) error {
	for _, e := range u.Entries() {
		if other := node.FileOtherwise(m.Cache.Service(e.ID), e); other != "" {
			return fmt.Errorf("the file of %s has %s than the agent runs it with; have its owner register it again", e.Key, other)
		}
	}
	return nil
}

func overridesTags(u *registry.Unit) bool {
	return slices.ContainsFunc(u.Entries(), func(e *registry.Entry) bool { return e.TagOverride })
}

// withCatalogTags gives services under tag override the catalog's tags. Replaying
// the stored ones would undo what the other writer has set.
func (m *mover) withCatalogTags(ctx context.Context, s plan.Step) (*registry.Unit, error) {
	u := s.Put
	if !overridesTags(u) {
		return u, nil
	}
	m.tagsMu.Lock()
	defer m.tagsMu.Unlock()
	if time.Since(m.tagsRead) > tagsFor || m.tagsToken != s.Token {
		catalog, err := m.readTags(ctx, s.Token)
		if err == nil && catalog.Node == nil {
			err = errors.New("its tags cannot be read from the catalog; the " + s.Role + " token needs " + report.Rule("node", m.Facts.Self.Node, "read"))
		}
		if err != nil {
			return nil, err
		}
		m.tags, m.tagsRead, m.tagsToken = catalog, time.Now(), s.Token
	}
	return u.Map(func(e *registry.Entry) *registry.Entry {
		if row := m.tags.Service(e.ID); e.TagOverride && row != nil {
			return e.WithTags(row.Tags)
		}
		return e
	}), nil
}

// readTags reads the rows of all in the batch that need it.
func (m *mover) readTags(ctx context.Context, token secret.Token) (*registry.Catalog, error) {
	var units []registry.Key
	for _, s := range m.steps {
		if overridesTags(s.Put) {
			units = append(units, s.Unit)
		}
	}
	if some := observe.Select(units); some.Fits() {
		return m.Consul.CatalogOf(ctx, token, m.Facts.Self.Node, consul.Consistent, some)
	}
	return m.Consul.Catalog(ctx, token, m.Facts.Self.Node, consul.Consistent)
}

// mendOutput puts back the output that registering a lone check blanks in the
// catalog. The agent would do so only minutes later, so a failure is ignored.
func (m *mover) mendOutput(ctx context.Context, s plan.Step) {
	key := s.Put.Head.Key
	some := consul.Selection{Checks: []string{key.ID}}
	catalog, err := m.Consul.CatalogOf(ctx, m.Reader, m.Facts.Self.Node, consul.Consistent, some)
	if err != nil || catalog.Serf() != registry.Passing {
		return
	}
	agent, err := m.Consul.AgentViewOf(ctx, m.Reader, some)
	if err != nil {
		return
	}
	if check, row := agent.Check(key.ID), catalog.Check(key.ID); check != nil && row != nil && !check.SameOutput(row) {
		seen := &node.Observation{Node: m.Facts.Self.Node, Catalog: catalog, Local: &node.Local{Agent: agent}}
		_ = WriteRows(ctx, m.Consul, s.Role, s.Token, seen, []registry.Key{key})
	}
}
