package tokenset

import (
	"fmt"
	"slices"

	"regkeep/registry"
	"regkeep/tokens"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// maxListed is how many problems of one block's services are shown one by one.
const maxListed = 20

// Problems lists what the keepers report, each once: they may share a Vault login.
func (k *Keepers) Problems() (problems []problem.Problem) {
	holders, ofBlock := map[secret.Token]string{}, map[string]int{}
	for _, keeper := range k.All() {
		state := keeper.State()
		for _, problem := range append(state.Problems, keeper.ownProblems(state, holders)...) {
			if keeper.OfService() && problem.Role != "" {
				ofBlock[keeper.Settings.Name]++
				if ofBlock[keeper.Settings.Name] > maxListed {
					continue
				}
			}
			if problem.Role != "" || !slices.Contains(problems, problem) {
				problems = append(problems, problem)
			}
		}
	}
	for n := range k.pools() {
		name := n.name
		if ofBlock[name] > maxListed {
			problems = append(problems, problem.Problem{Code: problem.ServiceTokens, Role: name, Message: fmt.Sprintf("its services have more problems than the %d that are shown; mend those first", maxListed)})
		}
		if n.pool.Full() {
			problems = append(problems, problem.Problem{Code: problem.ServiceTokens, Role: name, Message: fmt.Sprintf(
				"more than the limit of %d services need a token, and the rest get none; share them between two blocks", tokens.MaxServices)})
		}
	}
	return problems
}

// HasProblem reports whether a role has a problem, also if it is beyond those that Problems lists.
func (s *Set) HasProblem(code problem.Code, role string) bool {
	keeper := s.Now().Of(role)
	if keeper.Keeper == nil {
		return false
	}
	state := keeper.State()
	all := append(state.Problems, keeper.ownProblems(state, map[secret.Token]string{})...)
	return slices.ContainsFunc(all, func(p problem.Problem) bool { return p.Code == code && p.Role == role })
}

// ownProblems are those that a keeper cannot see. holders has the earlier keepers' tokens.
func (k Keeper) ownProblems(state tokens.State, holders map[secret.Token]string) []problem.Problem {
	switch other := holders[state.Current]; {
	case k.Role() == registry.CleanupRole:
	case k.Former && slices.ContainsFunc(state.Retiring, func(old tokens.Retiring) bool { return !old.Released }):
		return []problem.Problem{{Code: problem.TokenRetiring, Role: k.Role(), Message: "it has left the settings, but may still be in use and is no longer replaced; " +
			"put its settings back, or register what is on it under another token"}}
	case state.Current.IsZero():
	case other != "":
		return []problem.Problem{{Code: problem.TokenShared, Role: k.Role(), Message: fmt.Sprintf(
			"it is the same token as %q, so entries on it count as that one's; give each name a token of its own", other)}}
	default:
		holders[state.Current] = k.Role()
	}
	return nil
}
