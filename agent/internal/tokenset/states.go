package tokenset

import (
	"cmp"
	"slices"

	"regkeep/reconcile"
	"regkeep/registry"
	"regkeep/tokens"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
)

// States is what the keepers held at one moment, by name.
type States struct {
	set     *Set
	keepers []Keeper
	states  map[string]tokens.State
}

// States reads every keeper.
func (s *Set) States() States {
	all := s.All()
	states := States{s, all, make(map[string]tokens.State, len(all))}
	for _, k := range all {
		states.states[k.Role()] = k.State()
	}
	return states
}

// current returns nil for a name without a valid token, or that the settings do not have.
func (s States) current(name string) *secret.Token {
	if state := s.states[name]; state.Ready && s.set.Get(name) != nil {
		return &state.Current
	}
	return nil
}

// Cleanup returns the token that serves as the cleanup token, or nil. While the one that is
// meant to is out of order, which is reported, the registration token may still serve.
func (s States) Cleanup() *secret.Token {
	if s.set == nil {
		return nil
	}
	return cmp.Or(s.current(s.set.cleanup), s.current(registry.RegistrationRole))
}

// Has reports whether a token is a current one.
func (s States) Has(token secret.Fingerprint) bool {
	return slices.ContainsFunc(s.keepers, func(k Keeper) bool { return s.states[k.Role()].Current.Fingerprint() == token })
}

// HasLease reports whether a token is a lease that one of the keepers is yet to revoke.
func (s States) HasLease(token secret.Fingerprint) bool {
	for _, k := range s.keepers {
		state := s.states[k.Role()]
		retiring := slices.ContainsFunc(state.Retiring, func(old tokens.Retiring) bool { return old.Leased && old.Token.Fingerprint() == token })
		if retiring || k.Settings.Leased() && state.Current.Fingerprint() == token {
			return true
		}
	}
	return false
}

// RetiringLeases lists the living, replaced leases that entries can be on.
func (s States) RetiringLeases() (leases []secret.Fingerprint) {
	for _, k := range s.keepers {
		for _, old := range s.states[k.Role()].Retiring {
			if old.Leased && !old.Dead && k.Role() != registry.CleanupRole {
				leases = append(leases, old.Token.Fingerprint())
			}
		}
	}
	return leases
}

// Input returns the tokens for a step of the controller. declared returns a name's declarations.
func (s States) Input(declared func(name string) *registry.Declarations) reconcile.Input {
	in := reconcile.Input{Cleanup: s.Cleanup(), Names: make([]reconcile.Name, 0, len(s.set.order)+len(s.keepers))}
	for _, t := range s.set.order {
		if t.Name != registry.CleanupRole {
			name := s.name(t.Name, false)
			name.Declared, name.AdoptServices, name.Slots = declared(t.Name), t.AdoptServices, t.AgentSlots
			name.PerService, name.ExtendWorkloads = t.PerService(), t.ExtendWorkloads
			in.Names = append(in.Names, name)
		}
	}
	for _, k := range s.keepers {
		if k.Former && k.Role() != registry.CleanupRole || k.OfService() {
			in.Names = append(in.Names, s.name(k.Role(), k.Former))
		}
	}
	return in
}

func (s States) name(role string, former bool) reconcile.Name {
	name := reconcile.Name{Role: role, Former: former}
	if p := s.set.pool(role); p != nil && !former && s.set.Get(role) == nil {
		name.Failing = p.Full()
		return name // its services have the tokens
	}
	state := s.states[role]
	name.Held, name.Failing = []secret.Token{state.Current}, len(state.Problems) > 0
	if state.Ready && !former {
		name.Current = &state.Current
	}
	for _, old := range state.Retiring {
		name.Held = append(name.Held, old.Token)
		if old.Dead {
			name.Ended = append(name.Ended, old.Token)
		}
	}
	return name
}

// Release tells each keeper what a step, given this Input, found out about its tokens.
func (s States) Release(report reconcile.Report) {
	if report.Complete {
		s.want(report.Wanted)
	}
	for _, k := range s.keepers {
		state := s.states[k.Role()]
		if slices.Contains(report.Dead, state.Current) {
			k.Suspect()
		}
		for _, fingerprint := range state.CutOff {
			k.release(fingerprint, report, true)
		}
		for _, old := range state.Retiring {
			if !old.Leased && s.isCurrent(old.Token) { // a file went to another name, and its entries with it
				k.SetInUse(old.Token.Fingerprint(), false)
				continue
			}
			k.release(old.Token.Fingerprint(), report, old.NoOverlap || old.Released || state.Full)
		}
	}
}

// want tells each pool which of its services need a token.
func (s States) want(roles []string) {
	for _, p := range s.set.pools {
		services := map[string]bool{}
		for _, role := range roles {
			if block, service, _ := rolename.Split(role); block == p.settings.Name {
				services[service] = true
			}
		}
		p.Want(services)
	}
}

func (s States) isCurrent(token secret.Token) bool {
	return slices.ContainsFunc(s.keepers, func(k Keeper) bool { return k.Role() != registry.CleanupRole && s.states[k.Role()].Current == token })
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
	case k.Role() == registry.CleanupRole: // nothing is registered under it
		k.SetInUse(token, false)
	case users > 0 || slices.Contains(report.Left, token): // the overlap starts again
		k.SetInUse(token, true)
	case report.Complete && !slices.Contains(report.AwaitSync, token):
		k.SetInUse(token, false)
	}
}
