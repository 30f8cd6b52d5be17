// Package oneshot is for the commands that run once and need no daemon: it borrows
// their tokens, and puts back what a cleanup has deleted.
package oneshot

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// Borrowed are the tokens of a command that runs once, and its client of the Consul agent.
type Borrowed struct {
	Consul                *consul.Client
	Registration, Cleanup secret.Token

	logger   hclog.Logger
	releases []func(context.Context) error
}

// Borrow obtains both tokens. Where only one is set, it serves as both.
func Borrow(ctx context.Context, s *config.Settings, readOnly bool, logger hclog.Logger) (*Borrowed, error) {
	client, err := connect.Network{}.Consul(s.Consul, readOnly)
	if err != nil {
		return nil, err
	}
	s.LogWarnings(logger)
	issuers, err := connect.Network{}.OneShotIssuers(s, logger)
	if err != nil {
		return nil, err
	}
	b, byName := &Borrowed{Consul: client, logger: logger}, map[string]secret.Token{}
	names := slices.Compact([]string{registry.RegistrationRole, s.CleanupToken()})
	for _, name := range names {
		token, release, err := tokens.Borrow(ctx, s.Token(name).Source(name, issuers), client.Verify)
		byName[name], b.releases = token, append(b.releases, release)
		if err != nil {
			b.Release()
			if len(names) == 1 { // To someone who has given just a token, it has no name.
				return nil, err
			}
			return nil, fmt.Errorf("get the %s token: %w", name, err)
		}
	}
	b.Registration, b.Cleanup = byName[registry.RegistrationRole], byName[s.CleanupToken()]
	if b.Registration.IsZero() {
		b.Registration = b.Cleanup
	}
	return b, nil
}

// Release revokes what was minted, also after an interruption.
func (b *Borrowed) Release() {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	for _, release := range b.releases {
		if err := release(ctx); err != nil {
			b.logger.Warn("a lease could not be revoked, and lives until it expires", "error", err)
		}
	}
}
