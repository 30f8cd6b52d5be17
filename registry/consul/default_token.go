package consul

import (
	"context"
	"errors"

	"regkeep/tokens/secret"
)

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
