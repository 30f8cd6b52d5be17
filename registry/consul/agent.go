package consul

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// AgentView lists what the agent holds. During a reload the lists are briefly
// empty.
func (c *Client) AgentView(ctx context.Context, token secret.Token) (*registry.View, error) {
	return c.agentView(ctx, token, filters{})
}

func (c *Client) agentView(ctx context.Context, token secret.Token, only filters) (*registry.View, error) {
	services, err := get[map[string]*registry.Service](ctx, c, token, "list the agent's services", strings.TrimRight("/v1/agent/services?"+only.services, "?&"))
	if err != nil {
		return nil, err
	}
	checks, err := get[map[string]*registry.Check](ctx, c, token, "list the agent's checks", strings.TrimRight("/v1/agent/checks?"+only.checks, "?&"))
	if err != nil {
		return nil, err
	}
	return registry.NewView(values(services), values(checks)), nil
}

// values lists a map's values in key order, without nulls.
func values[T any](m map[string]*T) []*T {
	list := make([]*T, 0, len(m))
	for _, key := range slices.Sorted(maps.Keys(m)) {
		if m[key] != nil {
			list = append(list, m[key])
		}
	}
	return list
}

// Status is the status of one check.
type Status struct{ Status, ServiceID string }

// NotPassing returns the checks that are not passing, by ID. The agent does the
// filtering, which makes this the cheap way to notice a change of health.
func (c *Client) NotPassing(ctx context.Context, token secret.Token) (map[string]Status, error) {
	return get[map[string]Status](ctx, c, token, "list the agent's checks",
		"/v1/agent/checks?filter="+url.QueryEscape(`Status != "passing"`))
}

var errUnaddressable = fmt.Errorf("%w: the agent would take this ID for another one", ErrRefused)

// Holds asks for one service by ID. Unlike a list, a false here cannot come
// from an ACL filter: a service that the token may not read gives ErrDenied.
func (c *Client) Holds(ctx context.Context, token secret.Token, serviceID string) (bool, error) {
	if !registry.Addressable(serviceID) {
		return false, errUnaddressable
	}
	_, err := get[struct{}](ctx, c, token, "look up the service at the agent", "/v1/agent/service/"+url.PathEscape(serviceID))
	if errors.Is(err, ErrUnknownID) {
		return false, nil
	}
	return err == nil, err
}

// Register sends a service or check definition to the agent. Success says
// nothing of the catalog.
func (c *Client) Register(ctx context.Context, token secret.Token, kind registry.Kind, body json.RawMessage) error {
	return c.put(ctx, token, "register the "+string(kind), "/v1/agent/"+string(kind)+"/register", body)
}

// Deregister removes an entry from the agent; a service takes its checks and its
// nested sidecar along. An absent entry may give ErrUnknownID.
func (c *Client) Deregister(ctx context.Context, token secret.Token, key registry.Key) error {
	return c.putOn(ctx, token, "deregister the "+string(key.Kind)+" at the agent",
		"/v1/agent/"+string(key.Kind)+"/deregister/", key.ID, "", nil)
}

// Maintain enables the maintenance mode that a stored check stands for: a
// service's, or the node's.
func (c *Client) Maintain(ctx context.Context, token secret.Token, check *registry.Entry) error {
	const op = "enable maintenance mode"
	query := "?enable=true&reason=" + url.QueryEscape(check.Notes)
	if check.ServiceID == "" {
		return c.put(ctx, token, op, "/v1/agent/maintenance"+query, nil)
	}
	return c.putOn(ctx, token, op, "/v1/agent/service/maintenance/", check.ServiceID, query, nil)
}

// UpdateTTL gives a TTL check a status and an output.
func (c *Client) UpdateTTL(ctx context.Context, token secret.Token, checkID, status, output string) error {
	body, _ := json.Marshal(struct{ Status, Output string }{status, output}) // it holds only strings
	return c.putOn(ctx, token, "update the TTL check", "/v1/agent/check/update/", checkID, "", body)
}

// FailTTL turns a TTL check critical.
func (c *Client) FailTTL(ctx context.Context, token secret.Token, checkID, output string) error {
	query := "?note=" + url.QueryEscape(output)
	return c.putOn(ctx, token, "fail the TTL check", "/v1/agent/check/fail/", checkID, query, nil)
}

// putOn is put for a path that ends with an entry's ID.
func (c *Client) putOn(ctx context.Context, token secret.Token, op, path, id, query string, body []byte) error {
	if !registry.Addressable(id) {
		return errUnaddressable
	}
	return c.put(ctx, token, op, path+url.PathEscape(id)+query, body)
}
