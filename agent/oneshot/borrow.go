// Package oneshot is for the commands that run once and need no daemon: it borrows
// their tokens, and puts back what a cleanup has deleted.
package oneshot

import (
	"context"
	"fmt"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// Borrowed are the tokens of a command that runs once.
type Borrowed struct {
	Registration, Cleanup secret.Token

	logger   hclog.Logger
	releases []func(context.Context) error
}

// BorrowTokens obtains both tokens. Where only one is set, it serves as both.
func BorrowTokens(
	ctx context.Context, s *config.Settings, client *consul.Client, logger hclog.Logger,
) (*Borrowed, error) {
	s.LogWarnings(logger)
	issuers, err := connect.Network{}.OneShotIssuers(s, logger)
	if err != nil {
		return nil, err
	}
	b := &Borrowed{logger: logger}
	b.Registration, err = b.borrow(ctx, issuers, s.Token(registry.RegistrationRole), client)
	if err != nil {
		return nil, err
	}
	b.Cleanup = b.Registration
	if name := s.CleanupToken(); name != registry.RegistrationRole {
		b.Cleanup, err = b.borrow(ctx, issuers, s.Token(name), client)
		if err != nil {
			return nil, err
		}
	}
	if b.Registration.IsZero() {
		b.Registration = b.Cleanup
	}
	return b, nil
}

func (b *Borrowed) borrow(
	ctx context.Context, issuers tokens.Issuers, t config.Token, client *consul.Client,
) (secret.Token, error) {
	token, release, err := tokens.Borrow(ctx, t.Source(t.Name, issuers), client.Verify)
	b.releases = append(b.releases, release)
	if err != nil {
		b.Release()
		return token, fmt.Errorf("get the %s token: %w", t.Name, err)
	}
	return token, nil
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
