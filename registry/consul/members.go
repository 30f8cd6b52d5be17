package consul

import (
	"context"

	"regkeep/tokens/secret"
)

// GossipMember is a node as an agent's gossip pool has it.
type GossipMember struct {
	Name   string
	Status int
}

// HasLeft reports whether the node was stopped in good order, or forced out.
func (m GossipMember) HasLeft() bool {
	const serfLeaving, serfLeft = 2, 3
	return m.Status == serfLeaving || m.Status == serfLeft
}

// GossipMembers lists the members that the token may read. It has those that have left while
// the agent ran, until Consul reaps them.
func (c *Client) GossipMembers(ctx context.Context, token secret.Token) ([]GossipMember, error) {
	return get[[]GossipMember](ctx, c, token, "list the agent's members", "/v1/agent/members")
}
