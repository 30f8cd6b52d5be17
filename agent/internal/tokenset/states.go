package tokenset

import (
	"slices"

	"regkeep/reconcile"
	"regkeep/registry"
	"regkeep/tokens"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
)

// States is what the keepers held at one moment, by name.
type States struct {
	set     *Keepers
	keepers []Keeper
	states  map[string]tokens.State
}

// States reads every keeper.
func (k *Keepers) States() States {
	all := k.All()
	states := States{k, all, make(map[string]tokens.State, len(all))}
	for _, keeper := range all {
		states.states[keeper.Role()] = keeper.State()
	}
	return states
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

// Input returns the tokens for a step of the controller. declared returns what a services directory has.
func (s States) Input(declared func(path string) *registry.Declarations) reconcile.Input {
	in := reconcile.Input{
		Cleanup: s.set.cleanupAmong(func(role string) tokens.State { return s.states[role] }),
		Names:   make([]reconcile.Name, 0, s.set.Count()),
	}
	for _, n := range s.set.names {
		if t := &n.settings; !n.former && t.Name != registry.CleanupRole {
			name := s.name(t.Name, false)
			name.Declared, name.AdoptServices, name.Slots = declared(t.ServicesDir), t.AdoptServices, t.AgentSlots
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
	if n := s.set.byKey[nameKey{role, true}]; n != nil && !former && !n.former {
		name.Failing = n.pool.Full()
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
	for n := range s.set.pools() {
		services := map[string]bool{}
		for _, role := range roles {
			if block, service, _ := rolename.Split(role); block == n.name {
				services[service] = true
			}
		}
		n.pool.Want(services)
	}
}

func (s States) isCurrent(token secret.Token) bool {
	return slices.ContainsFunc(s.keepers, func(k Keeper) bool { return k.Role() != registry.CleanupRole && s.states[k.Role()].Current == token })
}

// release lets an old token go once nothing needs it. A token in use starts its overlap again.
func (k Keeper) release(token secret.Fingerprint, report reconcile.Report, urgent bool) {
	verdict := report.Use(token).Verdict(urgent)
	if k.Role() == registry.CleanupRole { // nothing is registered under it
		verdict = reconcile.Free
	}
	if verdict != reconcile.Unconfirmed {
		k.SetInUse(token, verdict == reconcile.InUse)
	}
}
