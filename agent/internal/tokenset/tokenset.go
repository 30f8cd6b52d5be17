// Package tokenset is the daemon's set of named token keepers. It starts them, stops
// them, and retires the tokens of names that the settings no longer have.
package tokenset

import (
	"context"
	"slices"
	"sync"

	"regkeep/reconcile"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// The names of the two tokens that every node has.
const (
	Registration = "registration"
	Cleanup      = "cleanup"
)

// Spec describes one named token.
type Spec struct {
	Name   string
	Source tokens.Source
	// These are as in tokens.Options.
	Sink, OnRotate string
	Sinks          []tokens.Sink
}

// Keeper keeps the tokens of one name.
type Keeper struct {
	*tokens.Keeper
	Name string
	// Former is set for a name that the settings no longer have. Its tokens retire.
	Former bool
}

// Set never changes once it is made. A nil Set has no keepers.
type Set struct{ keepers []Keeper }

// New makes a keeper for each spec, and one for each other name that the store has
// tokens of. common has the options that all share.
func New(specs []Spec, common tokens.Options) *Set {
	s := &Set{}
	add := func(spec Spec, former bool) {
		o := common
		o.Role, o.Source, o.Sink, o.Sinks, o.OnRotate = spec.Name, spec.Source, spec.Sink, spec.Sinks, spec.OnRotate
		s.keepers = append(s.keepers, Keeper{Keeper: tokens.NewKeeper(o), Name: spec.Name, Former: former})
	}
	for _, spec := range specs {
		add(spec, false)
	}
	for _, name := range common.Store.Roles() {
		if !slices.ContainsFunc(specs, func(spec Spec) bool { return spec.Name == name }) {
			add(Spec{Name: name, Source: tokens.Static("none", secret.Token{})}, true)
		}
	}
	return s
}

// Run runs every keeper until ctx ends. Stopping revokes nothing.
func (s *Set) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, k := range s.keepers {
		running.Go(func() { k.Run(ctx) })
	}
	running.Wait()
}

// All lists the keepers: those of the settings in their order, then the former ones.
func (s *Set) All() []Keeper {
	if s == nil {
		return nil
	}
	return s.keepers
}

// Get returns nil for a name that the settings do not have.
func (s *Set) Get(name string) *tokens.Keeper {
	for _, k := range s.All() {
		if k.Name == name && !k.Former {
			return k.Keeper
		}
	}
	return nil
}

// Problems lists what the keepers report, each once: they may share a Vault login.
func (s *Set) Problems() (problems []tokens.Problem) {
	for _, k := range s.All() {
		for _, problem := range k.State().Problems {
			if !slices.Contains(problems, problem) {
				problems = append(problems, problem)
			}
		}
	}
	return problems
}

// States is what the keepers held at one moment, by name.
type States struct {
	set    *Set
	states map[string]tokens.State
}

// States reads every keeper.
func (s *Set) States() States {
	states := States{s, make(map[string]tokens.State, len(s.All()))}
	for _, k := range s.All() {
		states.states[k.Name] = k.State()
	}
	return states
}

// Input returns the tokens for a step of the controller.
func (s States) Input() (in reconcile.Input) {
	registration, cleanup := s.states[Registration], s.states[Cleanup]
	if registration.Ready {
		in.Registration = &registration.Current
	}
	// A cleanup token that is out of order is reported; the other may still serve.
	in.Cleanup = in.Registration
	if s.set.Get(Cleanup) != nil && cleanup.Ready {
		in.Cleanup = &cleanup.Current
	}
	in.Held = []secret.Token{registration.Current}
	for _, old := range registration.Retiring {
		in.Held = append(in.Held, old.Token)
		if old.Dead {
			in.Ended = append(in.Ended, old.Token)
		}
	}
	return in
}

// Release tells each keeper what a step, given this Input, found out about its tokens.
func (s States) Release(report reconcile.Report) {
	for _, k := range s.set.All() {
		state := s.states[k.Name]
		if slices.Contains(report.Dead, state.Current) {
			k.Suspect()
		}
		for _, fingerprint := range state.CutOff {
			k.release(fingerprint, report, true)
		}
		for _, old := range state.Retiring {
			k.release(old.Token.Fingerprint(), report, old.NoOverlap || old.Released || state.Full)
		}
	}
}

// release lets an old token go only when no entry is on it, and a full sync has
// confirmed the moves. Checks that only wait for their probe can do without their
// token, since repairs follow their health. They do not count if the token must go.
func (k Keeper) release(token secret.Fingerprint, report reconcile.Report, mustGo bool) {
	users := report.OnToken[token]
	if mustGo {
		users -= report.Waiting[token]
	}
	switch {
	case k.Name == Cleanup: // nothing is registered under it
		k.SetInUse(token, false)
	case users > 0 || slices.Contains(report.Left, token): // the overlap starts again
		k.SetInUse(token, true)
	case report.Complete && !slices.Contains(report.AwaitSync, token):
		k.SetInUse(token, false)
	}
}
