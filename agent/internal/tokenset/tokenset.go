// Package tokenset is the daemon's set of named token keepers. It starts them, stops
// them, and retires the tokens of names that the settings no longer have.
package tokenset

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"regkeep/agent/config"
	"regkeep/tokens"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
)

// Spec describes one named token, or a block with a token for each service.
type Spec struct {
	config.Token
	// These are as in tokens.Options.
	Source      tokens.Source
	Sinks       []tokens.Sink
	StartsAgent bool
	CheckEvery  time.Duration
	// Inspector, if set, replaces the common one.
	Inspector tokens.Inspector
}

// Keeper keeps the tokens of one name, or of one service.
type Keeper struct {
	*tokens.Keeper
	// Settings are those of its block.
	Settings *config.Token
	// Former is set for a name that the settings no longer have. Its tokens retire.
	Former bool
}

// OfService reports whether it keeps the tokens of one service.
func (k Keeper) OfService() bool { return k.Role() != k.Settings.Name }

// pool is a block with a token for each service.
type pool struct {
	*tokens.Pool
	settings *config.Token
	former   bool
}

// Set has the same names for as long as it lives; only the services in a pool change.
// A nil Set has no keepers.
type Set struct {
	// Provisional is as in tokens.Options.
	Provisional bool

	keepers []Keeper
	pools   []pool
	// order has the settings of each name, as they are given.
	order   []*config.Token
	cleanup string
}

// New makes a keeper or a pool for each spec, and one for each other name that the store has
// tokens of. cleanup names the spec that serves as the cleanup token. common has the options
// that all share, and the overlap of the former names.
func New(specs []Spec, cleanup string, common tokens.Options) *Set {
	s := &Set{Provisional: common.Provisional, cleanup: cleanup}
	add := func(spec Spec, perService, former bool) {
		o := common
		o.Role, o.Source, o.Sinks, o.OnRotate = spec.Name, spec.Source, spec.Sinks, spec.OnRotate
		o.RotateEvery, o.Overlap, o.StartsAgent = spec.RotateEvery, spec.Overlap, spec.StartsAgent
		o.CheckEvery, o.Inspector = spec.CheckEvery, cmp.Or(spec.Inspector, o.Inspector)
		if perService {
			s.pools = append(s.pools, pool{tokens.NewPool(o, spec.VaultCreds), &spec.Token, former})
		} else {
			s.keepers = append(s.keepers, Keeper{tokens.NewKeeper(o), &spec.Token, former})
		}
		if !former {
			s.order = append(s.order, &spec.Token)
		}
	}
	for _, spec := range specs {
		add(spec, spec.PerService(), false)
	}
	for _, role := range common.Store.Roles() {
		block, _, ofService := rolename.Split(role)
		if ofService && s.pool(block) == nil || !ofService && s.Get(role) == nil {
			add(Spec{Token: config.Token{Name: block, Overlap: common.Overlap}, Source: tokens.Static("none", secret.Token{})}, ofService, true)
		}
	}
	return s
}

func (s *Set) pool(block string) *pool {
	if i := slices.IndexFunc(s.pools, func(p pool) bool { return p.settings.Name == block }); i >= 0 {
		return &s.pools[i]
	}
	return nil
}

// Run runs every keeper until ctx ends. Stopping revokes nothing.
func (s *Set) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, k := range s.keepers {
		running.Go(func() { k.Run(ctx) })
	}
	for _, p := range s.pools {
		running.Go(func() { p.Run(ctx) })
	}
	running.Wait()
}

// All lists the keepers: those of the settings in their order, the former ones, and then the services'.
func (s *Set) All() []Keeper {
	if s == nil {
		return nil
	}
	all := slices.Clip(s.keepers)
	for _, p := range s.pools {
		services := p.Keepers()
		all = slices.Grow(all, len(services))
		for _, k := range services {
			all = append(all, Keeper{k, p.settings, p.former})
		}
	}
	return all
}

// Names lists the names of the settings.
func (s *Set) Names() (names []string) {
	if s == nil {
		return nil
	}
	for _, t := range s.order {
		names = append(names, t.Name)
	}
	return names
}

// Get returns nil for a name that the settings do not have, or that has a token for each service.
func (s *Set) Get(name string) *tokens.Keeper {
	if s == nil {
		return nil
	}
	for _, k := range s.keepers {
		if k.Role() == name && !k.Former {
			return k.Keeper
		}
	}
	return nil
}

// Need returns the keeper of a service's role, which obtains a token if it has none. It
// returns nil if the service can have no token.
func (s *Set) Need(role string) *tokens.Keeper {
	block, service, _ := rolename.Split(role)
	if s == nil || s.pool(block) == nil {
		return nil
	}
	return s.pool(block).Need(service)
}
