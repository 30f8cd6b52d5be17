package consul

import (
	"context"
	"errors"
	"slices"

	"regkeep/tokens/secret"
)

// Anonymous returns the token whose rights a caller without a token has, while the slot default is empty.
func Anonymous() secret.Token { return secret.New("anonymous") }

// Writes returns some of what a token may write, or nothing if no such right is found. Consul shows a token
// none of its rules, and only answers for one name at a time. So this asks about each kind of resource, the
// agent's node, the likely names, the token's identities, and each service that reader sees at the agent
// or in the catalog.
func (c *Client) Writes(ctx context.Context, token, reader secret.Token, self Self, likely ...string) ([]Right, error) {
	names := append([]string{AnyName, self.Node}, likely...)
	var asked []Right
	for _, resource := range []string{"service", "intention", "node", "agent", "key", "session", "event", "query"} {
		asked = append(asked, writesOn(resource, names...)...)
	}
	whole := []string{"acl", "operator", "keyring"}
	if self.HasMeshRules() {
		whole = append(whole, "mesh", "peering")
	}
	for _, resource := range whole {
		asked = append(asked, writesOn(resource, "")...)
	}
	own, err := c.identityWrites(ctx, token)
	if err != nil {
		return nil, err
	}
	local, err := get[map[string]struct{ Service string }](ctx, c, reader, "list the agent's services", "/v1/agent/services")
	if err != nil {
		return nil, err
	}
	for _, service := range local {
		asked = append(asked, writesOn("service", service.Service)...)
	}
	// The catalog is read last, since that costs the servers something.
	if found, err := c.Has(ctx, token, slices.Concat(own, asked)...); err != nil || len(found) > 0 {
		return found, err
	}
	all, err := c.serviceNames(ctx, reader, Stale)
	if err != nil {
		return nil, err
	}
	return c.Has(ctx, token, writesOn("service", all...)...)
}

func writesOn(resource string, names ...string) (rights []Right) {
	for _, name := range names {
		rights = append(rights, Right{Resource: resource, Segment: name, Access: "write"})
	}
	return rights
}

// identityWrites returns what the token's service and node identities stand for.
func (c *Client) identityWrites(ctx context.Context, token secret.Token) (rights []Right, err error) {
	own, err := get[struct {
		ServiceIdentities []struct{ ServiceName string }
		NodeIdentities    []struct{ NodeName string }
	}](ctx, c, token, "look up the token", "/v1/acl/token/self?stale")
	if errors.Is(err, errACLsOff) {
		return nil, nil
	}
	for _, identity := range own.ServiceIdentities {
		rights = append(rights, writesOn("service", identity.ServiceName)...)
	}
	for _, identity := range own.NodeIdentities {
		rights = append(rights, writesOn("node", identity.NodeName)...)
	}
	return rights, err
}
