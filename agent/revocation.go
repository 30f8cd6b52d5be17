package agent

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"regkeep/agent/internal/tokenset"
	"regkeep/registry"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// replicationLag is how long a revocation may take to reach a secondary datacenter.
const replicationLag = 2 * time.Second

// LivingToken is a token that an operator wanted gone, and that Consul still knows.
type LivingToken struct {
	Token    secret.Fingerprint `json:"token"`
	Accessor string             `json:"accessor"`
}

// tokensOf lists the current and the retiring tokens of the keepers.
func tokensOf(keepers []tokenset.Keeper) (list []secret.Token) {
	for _, k := range keepers {
		state := k.State()
		if !state.Current.IsZero() {
			list = append(list, state.Current)
		}
		for _, old := range state.Retiring {
			list = append(list, old.Token)
		}
	}
	return list
}

// noLongerCurrent returns those of the tokens that no name has as its current one.
func (s *session) noLongerCurrent(list []secret.Token) []secret.Token {
	current := map[secret.Token]bool{}
	for _, k := range s.keepers.Load().All() {
		current[k.State().Current] = true
	}
	return slices.DeleteFunc(slices.Clone(list), func(token secret.Token) bool { return current[token] })
}

// withdraw sees to it that nothing which is written under the tokens from now on is moved or published.
// An error means that this holds only until the daemon restarts.
func (s *session) withdraw(list ...secret.Token) (err error) {
	var files registry.Set
	if mirror := s.dataDir.mirror(); mirror != nil {
		contents, _ := mirror.Read() // without the files, the log's own records stand in
		files = contents.Entries
	}
	for _, token := range list {
		err = cmp.Or(s.log.Withdraw(token.Fingerprint(), files), err)
	}
	if err != nil {
		return fmt.Errorf("the old token could not be recorded as withdrawn, so a restart of regkeep would forget that: %w; "+
			"see regkeep status", err)
	}
	return nil
}

// stillAlive asks Consul about each replaced token that is not kept on purpose. A keeper also lets go of
// tokens that it cannot revoke, and Vault reports success for a lease that it has lost.
func (s *session) stillAlive(ctx context.Context, replaced []secret.Token, kept []secret.Fingerprint) ([]LivingToken, error) {
	alive, patience := []LivingToken{}, time.Now().Add(replicationLag)
	for _, token := range replaced {
		if slices.Contains(kept, token.Fingerprint()) {
			continue
		}
		accessor, err := s.consul.Accessor(ctx, token)
		for err == nil && accessor != "" && time.Now().Before(patience) && wait.Sleep(ctx, replicationLag/10) {
			accessor, err = s.consul.Accessor(ctx, token)
		}
		if err != nil {
			return nil, fmt.Errorf("the token was rotated, but it is unknown whether the old token %s is revoked: %w; "+
				"when Consul answers, look for it with consul acl token read -id %s",
				token.Fingerprint(), err, s.log.AccessorOf(token.Fingerprint()))
		}
		if accessor != "" {
			alive = append(alive, LivingToken{token.Fingerprint(), accessor})
		}
	}
	return alive, nil
}
