package consul

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/hashicorp/consul/api"

	"regkeep/tokens"
	"regkeep/tokens/secret"
)

var errNotReplicated = errors.New("the token has not reached every Consul server yet")

// Probe asks the servers about a token, past the agent's cache, and returns when
// it expires (zero for never). It wraps tokens.ErrDead only on the leader's
// word, from a consistent read: a follower may not have heard of a new token yet,
// and a leader that has just started may not have replayed its log.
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
		found, _, err := c.api.ACL().TokenReadSelf((&api.QueryOptions{AllowStale: stale, RequireConsistent: !stale}).WithContext(ctx))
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

// Right is one thing that a token may be allowed.
type Right struct{ Resource, Segment, Access string }

// Rule spells the policy rule that grants the right.
func (r Right) Rule() string {
	return fmt.Sprintf("%s %q { policy = %q }", r.Resource, r.Segment, r.Access)
}

// authorizePath is what Consul's own UI asks. It takes a POST and changes nothing.
const authorizePath = "/v1/internal/acl/authorize"

// Lacks returns the rights that the token does not have, without using any.
// With ACLs off it lacks none.
func (c *Client) Lacks(ctx context.Context, token secret.Token, rights ...Right) (lacking []Right, err error) {
	const mostAtOnce = 64
	for chunk := range slices.Chunk(rights, mostAtOnce) {
		err := call(ctx, token, "ask for the token's rights", requestTimeout, func(ctx context.Context) error {
			body, err := json.Marshal(chunk)
			if err != nil {
				return err
			}
			if body, _, err = c.send(ctx, http.MethodPost, authorizePath, body); err != nil {
				return err
			}
			var answers []struct{ Allow bool }
			if json.Unmarshal(body, &answers) != nil || len(answers) != len(chunk) {
				return errNotConsul
			}
			for i, answer := range answers {
				if !answer.Allow {
					lacking = append(lacking, chunk[i])
				}
			}
			return nil
		})
		if errors.Is(err, errACLsOff) {
			return nil, nil
		} else if err != nil {
			return nil, err
		}
	}
	return lacking, nil
}
