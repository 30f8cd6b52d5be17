package tokenset

import (
	"iter"

	"regkeep/agent/config"
	"regkeep/registry"
	"regkeep/tokens"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
)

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

// Keepers are those that run under one Plan. Only the services in a pool change.
// A caller that waits keeps their roles, and asks the Set again.
type Keepers struct {
	started, provisional bool
	cleanup              string
	// names has those of the settings in their order, and then the former ones.
	names []*name
	byKey map[nameKey]*name
}

func newKeepers(names []*name, plan Plan) *Keepers {
	k := &Keepers{
		started: true, provisional: plan.Provisional, cleanup: plan.Cleanup, names: names, byKey: map[nameKey]*name{},
	}
	for _, n := range names {
		k.byKey[n.nameKey] = n
	}
	return k
}

// Started is false while the daemon runs no keepers.
func (k *Keepers) Started() bool { return k.started }

// All lists the keepers: those of the settings in their order, the former ones, and then the services'.
func (k *Keepers) All() []Keeper {
	all := make([]Keeper, 0, len(k.names))
	for _, n := range k.names {
		if !n.perService {
			all = append(all, Keeper{n.keeper, &n.settings, n.former})
		}
	}
	for n := range k.pools() {
		for _, service := range n.pool.Keepers() {
			all = append(all, Keeper{service, &n.settings, n.former})
		}
	}
	return all
}

// Count counts the names and the services.
func (k *Keepers) Count() int {
	count := len(k.names)
	for n := range k.pools() {
		count += len(n.pool.Keepers())
	}
	return count
}

func (k *Keepers) pools() iter.Seq[*name] {
	return func(yield func(*name) bool) {
		for _, n := range k.names {
			if n.perService && !yield(n) {
				return
			}
		}
	}
}

// Names lists the names of the settings.
func (k *Keepers) Names() (names []string) {
	for _, n := range k.names {
		if !n.former {
			names = append(names, n.name)
		}
	}
	return names
}

// Of returns the keeper of any role. It is zero if there is none.
func (k *Keepers) Of(role string) Keeper {
	block, service, ofService := rolename.Split(role)
	switch n := k.byKey[nameKey{block, ofService}]; {
	case n == nil:
		return Keeper{}
	case ofService:
		return Keeper{n.pool.Keeper(service), &n.settings, n.former}
	default:
		return Keeper{n.keeper, &n.settings, n.former}
	}
}

// OfAll returns the keepers of those roles that have one.
func (k *Keepers) OfAll(roles []string) (keepers []Keeper) {
	for _, role := range roles {
		if keeper := k.Of(role); keeper.Keeper != nil {
			keepers = append(keepers, keeper)
		}
	}
	return keepers
}

// Get returns nil for a name that the settings do not have, or that has a token for each service.
func (k *Keepers) Get(role string) *tokens.Keeper {
	if n := k.byKey[nameKey{name: role}]; n != nil && !n.former {
		return n.keeper
	}
	return nil
}

// StateOf is zero for a name that Get has no keeper of.
func (k *Keepers) StateOf(role string) tokens.State {
	if keeper := k.Get(role); keeper != nil {
		return keeper.State()
	}
	return tokens.State{}
}

// Need is Get, but also takes a service's role, whose keeper then obtains a token if it has none.
// It returns nil if the service can have no token.
func (k *Keepers) Need(role string) *tokens.Keeper {
	block, service, ofService := rolename.Split(role)
	if n := k.byKey[nameKey{block, true}]; n != nil && ofService {
		return n.pool.Need(service)
	}
	return k.Get(role)
}

// Cleanup returns the token that serves as the cleanup token, or nil.
func (k *Keepers) Cleanup() *secret.Token { return k.cleanupAmong(k.StateOf) }

// cleanupAmong falls back on the registration token while the one that is meant to serve is
// out of order, which is reported.
func (k *Keepers) cleanupAmong(stateOf func(role string) tokens.State) *secret.Token {
	for _, role := range []string{k.cleanup, registry.RegistrationRole} {
		if state := stateOf(role); state.Ready && k.Get(role) != nil {
			return &state.Current
		}
	}
	return nil
}
