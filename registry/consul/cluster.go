package consul

import (
	"context"
	"errors"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// Member is a node in the agent's gossip pool.
type Member struct {
	Name, Address string
	Server, Alive bool
	// Left is set if it was stopped in good order, or forced out. It is listed until Consul reaps it.
	Left bool
}

// Members returns the members that the token may read, by lower-case name.
func (c *Client) Members(ctx context.Context, token secret.Token) (map[string]Member, error) {
	const serfAlive, serfLeaving, serfLeft = 1, 2, 3
	list, err := get[[]api.AgentMember](ctx, c, token, "list the agent's members", "/v1/agent/members")
	members := make(map[string]Member, len(list))
	for _, m := range list {
		left := m.Status == serfLeaving || m.Status == serfLeft
		members[strings.ToLower(m.Name)] = Member{m.Name, m.Addr, m.IsConsulServer(), m.Status == serfAlive, left}
	}
	return members, err
}

// Prune takes a member out of gossip for good. It needs operator:write.
func (c *Client) Prune(ctx context.Context, token secret.Token, member Member) error {
	if member.Alive {
		return errors.New("refusing to take a living member out of gossip")
	}
	return c.putOn(ctx, token, "take the node out of gossip", "/v1/agent/force-leave/", member.Name, "?prune", nil)
}

// Instance is a service's row in the catalog, in brief.
type Instance struct{ ServiceID, ServiceName string }

// ServiceNames lists the catalog's services from the leader.
func (c *Client) ServiceNames(ctx context.Context, token secret.Token) ([]string, error) {
	return c.serviceNames(ctx, token, Consistent)
}

func (c *Client) serviceNames(ctx context.Context, token secret.Token, f Freshness) ([]string, error) {
	tags, err := get[map[string][]string](ctx, c, token, "list the catalog's services", "/v1/catalog/services?"+string(f))
	return slices.Sorted(maps.Keys(tags)), err
}

// Instances lists a service's rows from the leader.
func (c *Client) Instances(ctx context.Context, token secret.Token, service string) ([]Instance, error) {
	if !registry.Addressable(service) {
		return nil, errUnaddressable
	}
	return get[[]Instance](ctx, c, token, "list a service's instances",
		"/v1/catalog/service/"+url.PathEscape(service)+"?consistent")
}
