package consul

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/consul/api"

	"regkeep/tokens"
	"regkeep/tokens/secret"
)

var errNotReplicated = errors.New("the token has not reached every Consul server yet")

// Probe asks the servers about a token, past the agent's cache, and returns when
// it expires (zero for never). It wraps tokens.ErrDead only on the leader's
// word: a follower may simply not have heard of a new token yet.
func (c *Client) Probe(ctx context.Context, token secret.Token) (time.Time, error) {
	expires, err := c.readToken(ctx, token, true)
	if !errors.Is(err, tokens.ErrDead) {
		return expires, err
	}
	if _, err := c.readToken(ctx, token, false); err != nil {
		return time.Time{}, err
	}
	return time.Time{}, errNotReplicated
}

// Verify implements tokens.Verifier.
func (c *Client) Verify(ctx context.Context, token secret.Token) error {
	_, err := c.Probe(ctx, token)
	return err
}

func (c *Client) readToken(ctx context.Context, token secret.Token, stale bool) (expires time.Time, err error) {
	err = call(ctx, token, "look up the token", requestTimeout, func(ctx context.Context) error {
		found, _, err := c.api.ACL().TokenReadSelf((&api.QueryOptions{AllowStale: stale}).WithContext(ctx))
		if err == nil && found.ExpirationTime != nil {
			expires = *found.ExpirationTime
		}
		return err
	})
	if errors.Is(err, errACLsOff) {
		return time.Time{}, nil
	}
	return expires, err
}
