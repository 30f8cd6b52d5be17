// Package tokenset is the daemon's set of named token keepers. It starts them, restarts those
// whose settings have changed, and retires the tokens of names that the settings no longer have.
package tokenset

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/internal/slots"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/rolename"
	"regkeep/tokens/textfile"
	"regkeep/tokens/wait"
)

// checkSlotsEvery is how often Consul is asked about a token in a slot. No entry is on such a
// token, so nothing else would show that it has been deleted.
const checkSlotsEvery = 30 * time.Second

// Plan says which keepers there should be, and what they work with.
type Plan struct {
	Tokens []config.Token
	// Cleanup is the name that serves as the cleanup token.
	Cleanup string
	// FormerOverlap is the overlap of the names that the settings no longer have.
	FormerOverlap time.Duration

	Consul  *consul.Client
	Issuers tokens.Issuers
	Slots   *slots.Slots
	// DryRun and Provisional are as in tokens.Options.
	DryRun, Provisional bool
}

// Set runs the keepers. It is safe for concurrent use.
type Set struct {
	common tokens.Options
	now    atomic.Pointer[Keepers]
	// changes counts the keepers' changes since the last gap that had none.
	changes atomic.Int64

	// changing is held while keepers are stopped and started. It guards the fields below.
	changing sync.Mutex
	vault    wait.Job[*tokens.Vault]
	running  map[nameKey]*name
}

// nameKey tells the names apart. One whose kind has changed is there twice until its old tokens have retired.
type nameKey struct {
	name       string
	perService bool
}

// name is a keeper, or a block with a token for each service.
type name struct {
	nameKey
	settings config.Token
	former   bool
	plan     Plan // the one that it was started under

	keeper *tokens.Keeper // nil if there is a pool
	pool   *tokens.Pool
	job    wait.Job[nameKey]
}

// New returns a Set that runs nothing yet. common has the store, the log and the callbacks.
func New(common tokens.Options) *Set {
	s := &Set{common: common, running: map[nameKey]*name{}}
	s.now.Store(&Keepers{})
	s.common.Changed = func() {
		if s.changes.Add(1) == 1 {
			s.tellChanges(common.Changed)
		}
	}
	s.common.Record = func(e tokens.Event) {
		common.Record(e)
		s.common.Changed() // the step writes the history
	}
	return s
}

// tellChanges tells the changes so far, and those of the next gap together at its end. Whoever is
// told reads every keeper, so the gap grows with their number, and that work stays a fixed share.
func (s *Set) tellChanges(changed func()) {
	const gapPerKeeper, longestGap = time.Millisecond, 250 * time.Millisecond
	told := s.changes.Load()
	changed()
	time.AfterFunc(min(time.Duration(s.Now().Count())*gapPerKeeper, longestGap), func() {
		if !s.changes.CompareAndSwap(told, 0) {
			s.tellChanges(changed)
		}
	})
}

// Now returns the keepers as they are. While one is being restarted, it has the state at which it stopped.
func (s *Set) Now() *Keepers { return s.now.Load() }

// Verified is Now, but has no keepers while they are provisional.
func (s *Set) Verified() *Keepers {
	if now := s.Now(); !now.provisional {
		return now
	}
	return &Keepers{}
}

// Apply restarts only the names that the plan changes. A keeper carries on from what its
// predecessor has stored, so a restart mints and revokes nothing.
func (s *Set) Apply(plan Plan) {
	s.changing.Lock()
	defer s.changing.Unlock()
	s.stopAllBut(s.wanted(plan))
	s.vault.Keep(plan.Issuers.Vault, func(ctx context.Context) {
		if plan.Issuers.Vault != nil {
			plan.Issuers.Vault.Run(ctx)
		}
	})
	wanted := s.wanted(plan) // one that has stopped may have stored its first token
	s.stopAllBut(wanted)
	var started []*name
	for i, n := range wanted {
		if s.running[n.nameKey] == nil {
			s.running[n.nameKey], started = s.newKeeper(n), append(started, n)
		}
		wanted[i] = s.running[n.nameKey]
	}
	s.now.Store(newKeepers(wanted, plan))
	for _, n := range started {
		n.job.Keep(n.nameKey, n.run)
	}
}

// Stop stops every keeper, and revokes nothing. Now goes on showing them as they stopped.
func (s *Set) Stop() {
	s.changing.Lock()
	defer s.changing.Unlock()
	s.stopAllBut(nil)
	s.vault.Stop()
}

// wanted lists the names of the plan, and then each other one that the store has tokens of.
func (s *Set) wanted(plan Plan) (list []*name) {
	listed := map[nameKey]bool{}
	add := func(n name) {
		if !listed[n.nameKey] {
			n.plan, listed[n.nameKey] = plan, true
			list = append(list, &n)
		}
	}
	for _, t := range plan.Tokens {
		add(name{nameKey: nameKey{t.Name, t.PerService()}, settings: t})
	}
	for _, role := range s.common.Store.Roles() {
		block, _, ofService := rolename.Split(role)
		settings := config.Token{Name: block, Schedule: config.Schedule{Overlap: plan.FormerOverlap}}
		add(name{nameKey: nameKey{block, ofService}, settings: settings, former: true})
	}
	return list
}

// stopAllBut leaves running only the names that are wanted just as they are.
func (s *Set) stopAllBut(wanted []*name) {
	unwanted := maps.Clone(s.running)
	for _, next := range wanted {
		if old := s.running[next.nameKey]; old != nil && s.same(old, next) {
			delete(unwanted, next.nameKey)
		}
	}
	var stopping sync.WaitGroup
	for key, n := range unwanted {
		stopping.Go(n.job.Stop)
		delete(s.running, key)
	}
	stopping.Wait()
}

// same reports whether the running keeper of a name is the one that next describes.
func (s *Set) same(running, next *name) bool {
	a, b := running.plan, next.plan
	switch {
	case running.former != next.former, !reflect.DeepEqual(running.settings, next.settings):
		return false
	case a.Consul != b.Consul, a.Issuers.Consul != b.Issuers.Consul, a.DryRun != b.DryRun, a.Provisional != b.Provisional:
		return false
	case a.Slots != b.Slots && len(next.settings.AgentSlots) > 0:
		return false
	}
	return a.Issuers.Vault == b.Issuers.Vault || !next.settings.Issued(tokens.ByVault) && !s.common.Store.HasVaultLeases(next.name)
}

// newKeeper gives a name its keeper or its pool.
func (s *Set) newKeeper(n *name) *name {
	t, plan, o := n.settings, n.plan, s.common
	o.Role, o.OnRotate, o.RotateEvery, o.Overlap = t.Name, t.OnRotate, t.RotateEvery, t.Overlap
	o.Inspector = Inspector(t, plan.Consul)
	o.Vault, o.Consul, o.DryRun, o.Provisional = plan.Issuers.Vault, plan.Issuers.Consul, plan.DryRun, plan.Provisional
	if t.TokenSink != "" && !plan.DryRun {
		textfile.RemoveLeftovers(t.TokenSink)
	}
	if t.TokenSink != "" {
		o.Sinks = []tokens.Sink{tokens.FileSink{Path: t.TokenSink, Template: t.TokenSinkTemplate, Group: t.TokenSinkGroup}}
	}
	if len(t.AgentSlots) > 0 {
		o.Sinks = append(o.Sinks, plan.Slots.Sink(t.Name))
		o.StartsAgent, o.CheckEvery = plan.Slots.File.Path != "", checkSlotsEvery
	}
	if n.perService {
		n.pool = tokens.NewPool(o, t.VaultCreds())
	} else {
		o.Source = t.Source(t.Name, plan.Issuers)
		n.keeper = tokens.NewKeeper(o)
	}
	return n
}

func (n *name) run(ctx context.Context) {
	if n.perService {
		n.pool.Run(ctx)
	} else {
		n.keeper.Run(ctx)
	}
}

// Inspector returns who is asked about a name's tokens. A secondary datacenter learns of a new
// token by replication, so the primary is asked about the token that replication needs.
func Inspector(t config.Token, client *consul.Client) tokens.Inspector {
	if slices.Contains(t.AgentSlots, consul.SlotReplication) {
		return consul.Primary{Client: client}
	}
	return client
}

// Rotate is tokens.Keeper.Rotate for a role. If a reload restarts its keeper, the next one is asked.
func (s *Set) Rotate(ctx context.Context, role string, revokeNow bool) (changed bool, err error) {
	var asked *tokens.Keeper
	for {
		s.changing.Lock()
		keeper := s.Now().Of(role).Keeper
		s.changing.Unlock()
		if keeper == nil || keeper == asked {
			return false, tokens.ErrStopped
		}
		asked = keeper
		changed, err = keeper.Rotate(ctx, revokeNow)
		if !errors.Is(err, tokens.ErrStopped) {
			return changed, err
		}
	}
}

// Tell calls f with the keeper of each role that has one. No keeper stops meanwhile, so none misses what it is told.
func (s *Set) Tell(roles []string, f func(Keeper)) {
	s.changing.Lock()
	defer s.changing.Unlock()
	for _, k := range s.Now().OfAll(roles) {
		f(k)
	}
}
