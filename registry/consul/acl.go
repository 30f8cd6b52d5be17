package consul

import (
	"context"
	"errors"
	"strings"

	"github.com/hashicorp/consul/api"

	"regkeep/tokens/secret"
)

var errNotReplicated = errors.New("the token has not reached every Consul server yet")

// Verify is Lifetime for a caller that only needs to know whether the token lives.
func (c *Client) Verify(ctx context.Context, token secret.Token) error {
	_, err := c.Lifetime(ctx, token)
	return err
}

// Lifetime asks the servers about a token, past the agent's cache. It wraps secret.ErrDead only
// if the leader says so, in a consistent read: a follower may not have heard of a new token yet,
// and a leader that has just started may not have replayed its log.
func (c *Client) Lifetime(ctx context.Context, token secret.Token) (secret.Lifetime, error) {
	found, err := c.Describe(ctx, token, Stale)
	if !errors.Is(err, secret.ErrDead) {
		return found.Lifetime, err
	}
	if _, err := c.Describe(ctx, token, Consistent); errors.Is(err, secret.ErrDead) {
		return secret.Lifetime{}, c.unlessUnreplicated(ctx, token, err)
	} else if err != nil {
		return secret.Lifetime{}, err
	}
	return secret.Lifetime{}, errNotReplicated
}

// Accepts implements tokens.Inspector, with a read that the agent answers itself.
func (c *Client) Accepts(ctx context.Context, token secret.Token) error {
	_, err := c.NotPassing(context.WithValue(ctx, newTokenKey{}, true), token)
	if errors.Is(err, ErrDenied) {
		return nil // the agent knows the token
	}
	return err
}

// Accessor implements tokens.Inspector. Any server may say that the token does
// not exist, but only the leader that it does: a follower may not have heard of
// a revocation yet.
func (c *Client) Accessor(ctx context.Context, token secret.Token) (string, error) {
	found, err := c.Describe(ctx, token, Stale)
	if err == nil {
		found, err = c.Describe(ctx, token, Consistent)
	}
	if errors.Is(err, secret.ErrDead) {
		return "", nil
	}
	return found.Accessor, err
}

// DefaultAccessor returns the accessor of the token that the agent gives to a request without one,
// or "" if it has no such token that lives. Consul's answer has the secret too, which is not decoded.
func (c *Client) DefaultAccessor(ctx context.Context) (string, error) {
	answer, err := get[struct{ AccessorID string }](ctx, c, secret.Token{},
		"ask the agent for its default token", "/v1/acl/token/self?stale")
	if errors.Is(err, secret.ErrDead) || errors.Is(err, errACLsOff) {
		return "", nil
	}
	return answer.AccessorID, err
}

// TokenFacts is what a token may read of itself. It is empty with ACLs off.
type TokenFacts struct {
	Accessor   string
	AuthMethod string // empty unless a login made it
	// OfRegkeep is set if that login was regkeep's.
	OfRegkeep bool
	secret.Lifetime
}

// Describe asks about a token: any server if f is Stale, or else the leader alone.
func (c *Client) Describe(ctx context.Context, token secret.Token, f Freshness) (TokenFacts, error) {
	query := api.QueryOptions{AllowStale: f == Stale, RequireConsistent: f != Stale}
	facts, err := c.lookUp(ctx, token, "look up the token", query)
	if errors.Is(err, errACLsOff) {
		return TokenFacts{}, nil
	}
	if c.LearnedAccessor != nil && facts.Accessor != "" {
		c.LearnedAccessor(token.Fingerprint(), facts.Accessor)
	}
	return facts, err
}

func (c *Client) lookUp(ctx context.Context, token secret.Token, op string, q api.QueryOptions) (TokenFacts, error) {
	ctx, cancel := under(ctx, token, requestTimeout)
	defer cancel()
	found, _, err := c.api.ACL().TokenReadSelf(q.WithContext(ctx))
	if err != nil {
		return TokenFacts{}, explain(op, token, err)
	}
	return TokenFacts{
		Accessor: found.AccessorID, AuthMethod: found.AuthMethod, Lifetime: lifetimeOf(found),
		OfRegkeep: strings.Contains(found.Description, `"requested_by":"regkeep"`),
	}, nil
}

func lifetimeOf(token *api.ACLToken) secret.Lifetime {
	life := secret.Lifetime{Created: token.CreateTime}
	if token.ExpirationTime != nil {
		life.Expires = *token.ExpirationTime
	}
	return life
}
