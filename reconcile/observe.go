package reconcile

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

const (
	// selfFor is how long the agent's description of itself is trusted.
	selfFor = 10 * time.Second
	// askNomadFor bounds the time for which Nomad may hold up a pass.
	askNomadFor = 2 * time.Second
	// touchedFor is how long regkeep answers for an entry that it wrote.
	touchedFor = 10 * time.Minute
)

// snapshot is all that a plan is made from.
type snapshot struct {
	scene
	rules   Rules
	self    consul.Self
	gc      bool
	dryRun  bool
	current *secret.Token // the registration token
	units   []*registry.Unit
	// unguarded is set if there is no mirror, without which nothing is replayed.
	unguarded bool
	rights    rights

	fingerprints map[secret.Token]secret.Fingerprint
	departures   map[registry.Key]time.Time
	records      map[registry.Key]intent.Record
	// heartbeats has the last of each TTL check on someone else's token.
	heartbeats map[registry.Key]time.Time
	held       map[secret.Fingerprint]time.Time
	standing   map[secret.Token]standing
	declared   *registry.Declarations
	applied    map[registry.Key]intent.Applied
	lost       []*registry.Unit
	tombstones map[registry.Key]intent.Tombstone

	drift    map[registry.Key]drift
	claims   []claim
	gaps     gaps
	ledger   *ledger
	since    sinceMap
	touched  map[registry.Key]time.Time
	setbacks setbacks
	fights   fights

	brokenSince time.Time // when the list of unusable files last changed
}

// observe takes a snapshot, or returns nil having said why not.
func (p *pass) observe(ctx context.Context, fresh bool) *snapshot {
	s := &snapshot{
		rules: p.Rules, gc: p.GC, dryRun: p.DryRun, declared: p.in.Declared, ledger: &p.ledger,
		unguarded: p.Mirror == nil && !p.DryRun, fingerprints: map[secret.Token]secret.Fingerprint{}, fights: p.fights,
	}
	if !p.readAgent(ctx, s, fresh) {
		return nil
	}
	s.self, s.units = p.self, s.local.files.Units(p.self.MarksSidecars())
	if !slices.Equal(s.local.broken, p.broken) {
		p.broken, p.brokenSince = s.local.broken, s.now
	}
	s.brokenSince = p.brokenSince
	for _, message := range s.local.broken {
		p.problem(codeDataDir, errors.New(message+"; the entry in it cannot be moved, and no token that it may hold is let go until the file is mended or removed"))
	}
	if p.Mirror != nil && p.Mirror.Overflows() != p.overflow {
		p.overflow = p.Mirror.Overflows()
		p.notice(codeRace, "the kernel dropped file events, so a move may have run unguarded; raise fs.inotify.max_queued_events")
	}
	next := sinceMap{}
	p.journal(s, next)
	p.checkSight(ctx, s)
	maps.DeleteFunc(p.touched, func(_ registry.Key, at time.Time) bool { return s.now.Sub(at) > touchedFor })
	s.touched = p.touched

	p.fights.expire(s.now)
	if s.catalog == nil {
		p.ledger.interrupt()
		clear(p.fights) // an outage explains the repairs that follow it
	} else {
		s.drift = findDrift(&s.scene, p.since, next)
		p.hearNomad(ctx, s, fresh)
		s.claims, s.gaps = judge(&s.scene, p.Rules)
		p.ledger.note(&s.scene, s.claims)
	}
	noteDeclared(s, p.since, next)
	p.since, s.since = next, next

	p.agentToken.observe(s)
	p.probe(ctx, s)
	s.current, s.standing = p.in.Registration, p.probes.standing
	p.readHeartbeats(ctx, s)
	p.askRights(ctx, s)
	// A new token deserves a new try. The attempts still count, or under frequent
	// rotation a task that always fails would never be reported.
	for t, b := range p.setbacks {
		token := p.in.Registration
		if t.action == actDelete {
			token = p.in.Cleanup
		}
		if token != nil && *token != b.token && b.err != nil {
			b.token, b.until, b.retried = *token, time.Time{}, true
			p.setbacks[t] = b
		}
	}
	s.setbacks = p.setbacks
	return s
}

// readAgent reads the catalog and the agent under one token, so that both are
// filtered alike. The cleanup token comes first: it is meant to read everything.
func (p *pass) readAgent(ctx context.Context, s *snapshot, fresh bool) bool {
	type candidate struct {
		role  string
		token *secret.Token
	}
	candidates := []candidate{{"cleanup", p.in.Cleanup}, {"registration", p.in.Registration}}
	if r := p.in.Registration; r != nil && (!r.IsZero() && *r == p.prefer || p.in.Cleanup != nil && *r == *p.in.Cleanup) {
		candidates[0], candidates[1] = candidates[1], candidates[0]
	}
	tried := map[secret.Token]bool{}
	for _, c := range candidates {
		if c.token == nil || tried[*c.token] {
			continue
		}
		tried[*c.token] = true
		switch err := p.readAs(ctx, *c.token, s, fresh); {
		case err == nil:
			p.report.Reader = *c.token
			return true
		case errors.Is(err, secret.ErrDead):
			p.died(*c.token)
		case errors.Is(err, consul.ErrDenied):
			p.problem(codePermission, needs(err, c.role, rule("agent_prefix", "", "read")))
			if c.token.IsZero() {
				p.problem(codePermission, errors.New("no token was given; set -token-file, -vault-creds or CONSUL_HTTP_TOKEN"))
			}
		case errors.Is(err, errDataDir):
			p.report.Err = err
			p.problem(codeDataDir, err)
			return false
		default:
			p.report.Problems = append(p.report.Problems, AgentDown(err))
			return false
		}
	}
	// No token may be valid because no agent is there to verify one.
	if len(tried) == 0 {
		if _, err := p.Consul.NotPassing(ctx, secret.Token{}); err != nil && !errors.Is(err, secret.ErrDead) {
			p.report.Problems = append(p.report.Problems, AgentDown(err))
		}
	}
	return false
}

// died takes one of our own tokens out of the pass, and tells the caller.
func (p *pass) died(token secret.Token) {
	p.report.Dead = append(p.report.Dead, token)
	for _, own := range []**secret.Token{&p.in.Registration, &p.in.Cleanup} {
		if *own != nil && **own == token {
			*own = nil
		}
	}
	p.wakeAt(time.Now().Add(retryEvery))
}

func (p *pass) readAs(ctx context.Context, token secret.Token, s *snapshot, fresh bool) error {
	if err := p.identify(ctx, token); err != nil {
		return err
	}
	s.node = p.self.Node
	switch {
	case p.catalog == nil:
		p.catalog, p.serverErr = p.Consul.Watch(ctx, token, p.self, p.Wake), nil
	case p.catalog.Use(token):
		fresh, p.serverWait = true, time.Time{}
	}
	if p.Nomad != nil && p.allocs == nil {
		p.allocs = p.Nomad.Watch(ctx, s.node, p.self.Datacenter, p.Wake)
	}
	var err error
	if s.catalog, err = p.readCatalog(ctx, fresh); errors.Is(err, secret.ErrDead) {
		return err
	} else if err != nil {
		p.problem(codeServers, fmt.Errorf("%w; nothing is deleted or repaired until the Consul servers answer", err))
	}
	if s.catalog != nil && s.catalog.Node != nil && s.catalog.Node.ID != p.self.NodeID {
		p.selfRead = time.Time{} // the agent may have come back with a new ID
	}
	return p.reader.read(ctx, token, p.self, &s.scene)
}

// identify learns which agent this is, and ties the data directory and the log to it.
func (p *pass) identify(ctx context.Context, token secret.Token) error {
	if time.Since(p.selfRead) < selfFor && token == p.selfToken {
		return nil
	}
	self, err := p.Consul.Self(ctx, token)
	if err != nil {
		return err
	}
	if p.DataDir.Path != "" {
		if err := p.DataDir.BelongsTo(self.NodeID, self.DataDir); err != nil {
			return fmt.Errorf("%w: %w", errDataDir, err)
		}
	}
	if self.Owner() != p.self.Owner() {
		p.stopWatches()
	}
	if err := p.Log.Bind(self.Owner()); err != nil {
		return err
	}
	p.self, p.selfRead, p.selfToken = self, time.Now(), token
	return nil
}

// readCatalog returns nil, and perhaps no error, if there is no reading to be had.
func (p *pass) readCatalog(ctx context.Context, fresh bool) (*registry.Catalog, error) {
	catalog, err := p.catalog.Latest()
	if !fresh && p.serverErr == nil {
		if err != nil {
			return nil, err
		}
		return catalog, nil
	}
	if p.serverErr == nil || !time.Now().Before(p.serverWait) {
		if catalog, p.serverErr = p.catalog.Refresh(ctx); p.serverErr == nil {
			p.serverRetry.Reset()
			p.confirm = false
			return catalog, nil
		}
		p.serverWait = time.Now().Add(p.serverRetry.NextBackOff())
	}
	p.wakeAt(p.serverWait)
	return nil, p.serverErr
}

// checkSight reports a reading token that cannot see a service that has a file,
// and turns to the registration token if that one sees more.
func (p *pass) checkSight(ctx context.Context, s *snapshot) {
	for _, u := range s.units {
		if u.Head.Kind != registry.KindService || s.local.agent.Has(u.Head.Key) {
			continue
		}
		role, other := "cleanup", p.in.Registration
		if other != nil && *other == p.report.Reader {
			role, other = "registration", nil
		}
		_, err := p.Consul.Holds(ctx, p.report.Reader, u.Head.ID)
		if !errors.Is(err, consul.ErrDenied) {
			return
		}
		p.problem(codePermission, needs(err, role, rule("service_prefix", "", "read")))
		if other != nil && *other != p.prefer {
			if view, err := p.Consul.AgentView(ctx, *other); err == nil && len(view.Services) > len(s.local.agent.Services) {
				p.prefer = *other
				p.wakeAt(s.now)
			}
		}
		return
	}
	if r := p.in.Registration; r != nil && !r.IsZero() && *r == p.prefer && *r == p.report.Reader {
		p.problem(codePermission, errors.New("the cleanup token cannot read every service, so the registration token reads instead; it needs "+
			rule("service_prefix", "", "read")))
	}
}

// hearNomad adds Nomad's testimony. Before a delete, what speaks against an entry
// is asked for afresh.
func (p *pass) hearNomad(ctx context.Context, s *snapshot, fresh bool) {
	if p.allocs == nil {
		return
	}
	s.nomad = p.allocs.Latest(s.allocations())
	if !fresh {
		return
	}
	claims, _ := judge(&s.scene, p.Rules)
	var ids []string
	for _, c := range claims {
		if c.kind == DeadAlloc && s.now.Sub(p.ledger.sightings[c.id()].first) >= p.Rules.grace(DeadAlloc) {
			ids = append(ids, nomad.AllocationOf(c.key.ID))
		}
	}
	if len(ids) > 0 {
		ctx, cancel := context.WithTimeout(ctx, askNomadFor)
		defer cancel()
		asked := p.Nomad.Ask(ctx, s.node, p.self.Datacenter, ids)
		maps.Copy(s.nomad.Allocations, asked.Allocations)
		s.nomad.Nodes, s.nomad.NodeErr = asked.Nodes, asked.NodeErr
	}
}
