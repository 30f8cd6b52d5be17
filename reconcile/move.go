package reconcile

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"regkeep/reconcile/guard"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
)

const (
	// movesAtOnce keeps the agent, which registers serially, from idling between
	// requests. More would only queue there, and widen the race with owners.
	movesAtOnce = 2
	// tagsFor is how long a reading of overridden tags may be used for replays.
	tagsFor = 250 * time.Millisecond
)

var errNotListed = errors.New("the agent has a file for it but does not list it")

// mover carries out the moves of one pass.
type mover struct {
	*pass
	guard *guard.Guard

	tagsMu   sync.Mutex
	tags     *registry.Catalog
	tagsRead time.Time
}

func (p *pass) moveAll(ctx context.Context, g *guard.Guard, moves []step) {
	m := &mover{pass: p, guard: g}
	p.run(ctx, moves, movesAtOnce, func(s step) error {
		err := m.move(ctx, s.stored, s.unit)
		p.count(&p.report.Moves, err)
		return needs(err, "registration", m.rulesFor(s.unit))
	})
	for _, s := range moves {
		p.watchdog.moved(s.unit, false) // closes the notes of those never replayed
	}
}

func (m *mover) rulesFor(u *registry.Unit) string {
	rules := writeRule(ownerName(m.snap, u.Head), m.snap.node)
	if u.Sidecar != nil {
		rules += " and " + writeRule(u.Sidecar.Head.Name, "")
	}
	return rules
}

// ownerName is the name of the service that an entry is or belongs to, or "".
func ownerName(s *snapshot, e *registry.Entry) string {
	if e.Kind == registry.KindService {
		return e.Name
	}
	return serviceName(s.local.agent, registry.ServiceKey(e.ServiceID))
}

// move replays u, if the files are still those of stored.
func (m *mover) move(ctx context.Context, stored, u *registry.Unit) error {
	if err := m.confirmHeld(ctx, u.Head); err != nil {
		return err
	}
	put, err := m.withTrueTags(ctx, u)
	if err != nil {
		return err
	}
	m.watchdog.expect(u) // again: a heartbeat may have come since the batch was recorded
	raced, err := m.guard.Replay(ctx, stored, put)
	m.watchdog.moved(u, raced || errors.Is(err, guard.ErrChanged))
	m.noteRace(u.Head.Key, err)
	if raced && err == nil {
		m.record(intent.Event{Action: "yield", Kind: string(u.Head.Kind), ID: u.Head.ID, Reason: "its owner wrote during the move, and the owner's write stands"})
	}
	if err != nil {
		return err
	}
	now := time.Now()
	for _, e := range u.Entries() {
		m.touch(now, e.Key)
	}
	if u.Head.Kind == registry.KindCheck && !raced {
		m.mendOutput(ctx, u.Head.Key)
	}
	return nil
}

// confirmHeld keeps a file that the agent does not go by from becoming a service.
func (m *mover) confirmHeld(ctx context.Context, head *registry.Entry) error {
	if m.snap.local.agent.Has(head.Key) {
		return nil
	}
	if head.Kind == registry.KindCheck {
		return fmt.Errorf("%w; can the token read it?", errNotListed)
	}
	held, err := m.Consul.Holds(ctx, m.guard.Token, head.ID)
	if err == nil && !held {
		return errNotListed
	}
	return err
}

// withTrueTags gives services under tag override the catalog's tags. Replaying
// the stored ones would undo what the other writer has set.
func (m *mover) withTrueTags(ctx context.Context, u *registry.Unit) (*registry.Unit, error) {
	if !slices.ContainsFunc(u.Entries(), func(e *registry.Entry) bool { return e.TagOverride }) {
		return u, nil
	}
	m.tagsMu.Lock()
	defer m.tagsMu.Unlock()
	if time.Since(m.tagsRead) > tagsFor {
		catalog, err := m.Consul.Catalog(ctx, m.guard.Token, m.snap.node, consul.Consistent)
		if err == nil && catalog.Node == nil {
			err = errors.New("its tags cannot be read from the catalog; the registration token needs " + rule("node", m.snap.node, "read"))
		}
		if err != nil {
			return nil, err
		}
		m.tags, m.tagsRead = catalog, time.Now()
	}
	return u.Map(func(e *registry.Entry) *registry.Entry {
		if row := m.tags.Service(e.ID); e.TagOverride && row != nil {
			return e.WithTags(row.Tags)
		}
		return e
	}), nil
}

// mendOutput puts back the output that registering a lone check blanks in the
// catalog. The agent would do so only minutes later, so a failure is no matter.
func (m *mover) mendOutput(ctx context.Context, key registry.Key) {
	catalog, err := m.Consul.Catalog(ctx, m.report.Reader, m.snap.node, consul.Consistent)
	if err != nil || catalog.Serf() != registry.Passing {
		return
	}
	agent, err := m.Consul.AgentView(ctx, m.report.Reader)
	if err != nil {
		return
	}
	if check, row := agent.Check(key.ID), catalog.Check(key.ID); check != nil && row != nil && !check.SameOutput(row) {
		s := &scene{node: m.snap.node, catalog: catalog, local: &localScene{agent: agent}}
		_ = writeRows(ctx, m.Consul, m.guard.Token, s, []registry.Key{key})
	}
}

// noteRace reports a race that the guard could not settle.
func (r *Reconciler) noteRace(key registry.Key, err error) {
	if errors.Is(err, guard.ErrLost) || errors.Is(err, guard.ErrUnsettled) {
		r.notice(codeRace, fmt.Sprintf("%s: %v", key, err))
	}
}
