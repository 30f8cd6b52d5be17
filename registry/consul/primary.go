package consul

import (
	"context"

	"github.com/hashicorp/consul/api"

	"regkeep/tokens/secret"
)

// Primary asks the primary datacenter about tokens. It is for the token with which a secondary
// datacenter replicates ACLs: while that token is dead, the secondary learns neither of its
// end nor of its successor.
type Primary struct{ *Client }

// Lifetime is Client.Lifetime at the datacenter that this one replicates from, if there is one.
func (p Primary) Lifetime(ctx context.Context, token secret.Token) (life secret.Lifetime, err error) {
	status, err := get[struct{ SourceDatacenter string }](ctx, p.Client, secret.Token{}, "ask for the primary datacenter", replicationPath)
	if err != nil {
		return life, err
	}
	if status.SourceDatacenter == "" {
		return p.Client.Lifetime(ctx, token)
	}
	return p.lifetimeIn(ctx, status.SourceDatacenter, token)
}

// lifetimeIn asks the leader of a datacenter about a token.
func (c *Client) lifetimeIn(ctx context.Context, dc string, token secret.Token) (life secret.Lifetime, err error) {
	err = call(ctx, token, "look up the token in "+dc, requestTimeout, func(ctx context.Context) error {
		query := &api.QueryOptions{Datacenter: dc, RequireConsistent: true}
		found, _, err := c.api.ACL().TokenReadSelf(query.WithContext(ctx))
		if err == nil {
			life = lifetimeOf(found)
		}
		return err
	})
	return life, err
}

// Accepts does not ask the agent, which learns of the token only after that is in its slot.
func (Primary) Accepts(context.Context, secret.Token) error { return nil }
