package consul

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/url"
	"slices"

	"github.com/hashicorp/consul/api"
	"golang.org/x/sync/errgroup"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// nodeServices is the answer of node-services, which filters by service name.
// The older /v1/catalog/node/ filters by ID, and so hides readable services.
type nodeServices struct {
	Node     *registry.Node
	Services []*registry.Service
}

// These two paths end where a query parameter can follow.
func servicesPath(node string) string {
	return "/v1/catalog/node-services/" + url.PathEscape(node) + "?"
}

// checksPath asks for every namespace if the client keeps to one, since serfHealth
// is in the default namespace.
func (c *Client) checksPath(node string) string {
	return "/v1/health/node/" + url.PathEscape(node) + "?" + c.inAllNamespaces()
}

// newCatalog leaves out imported rows, which belong to another cluster, and the
// checks of other namespaces but for serfHealth.
func (c *Client) newCatalog(rows nodeServices, checks []*registry.Check) *registry.Catalog {
	foreign := func(check *registry.Check) bool {
		return check == nil || check.PeerName != "" ||
			c.namespace != "" && check.ID != registry.SerfCheckID && !registry.SameNamespace(check.Namespace, c.namespace)
	}
	return &registry.Catalog{Node: rows.Node, View: registry.NewView(
		slices.DeleteFunc(slices.Clone(rows.Services), func(s *registry.Service) bool { return s == nil || s.PeerName != "" }),
		slices.DeleteFunc(slices.Clone(checks), foreign),
	)}
}

// Freshness is how a read is answered, spelled as the parameter that asks for it.
type Freshness string

const (
	// Stale may be answered by any server. It is never enough for a write.
	Stale Freshness = "stale"
	// Consistent is answered by a leader that has confirmed it still leads.
	Consistent Freshness = "consistent"
)

// Catalog reads one node's rows. Its two requests are no snapshot: a row that is
// written meanwhile may show in either.
func (c *Client) Catalog(ctx context.Context, token secret.Token, node string, f Freshness) (*registry.Catalog, error) {
	return c.catalog(ctx, token, node, f, filters{})
}

func (c *Client) catalog(ctx context.Context, token secret.Token, node string, f Freshness, only filters) (*registry.Catalog, error) {
	var checks []*registry.Check
	var reading errgroup.Group
	reading.Go(func() (err error) {
		checks, err = c.nodeChecks(ctx, token, node, only.checks+string(f))
		return err
	})
	rows, err := get[nodeServices](ctx, c, token, "read the node's services from the catalog", servicesPath(node)+only.services+string(f))
	if err := cmp.Or(err, reading.Wait()); err != nil {
		return nil, err
	}
	catalog := c.newCatalog(rows, checks)
	catalog.FromLeader = f == Consistent
	return catalog, nil
}

func (c *Client) nodeChecks(ctx context.Context, token secret.Token, node, query string) ([]*registry.Check, error) {
	return get[[]*registry.Check](ctx, c, token, "read the node's checks from the catalog", c.checksPath(node)+query)
}

// Nodes lists the names of the nodes that the token may read.
func (c *Client) Nodes(ctx context.Context, token secret.Token) (names []string, err error) {
	ctx, cancel := under(ctx, token, requestTimeout)
	defer cancel()
	nodes, _, err := c.api.Catalog().Nodes((&api.QueryOptions{RequireConsistent: true}).WithContext(ctx))
	for _, n := range nodes {
		names = append(names, n.Node)
	}
	return names, explain("list the catalog's nodes", token, err)
}

// AgentStatus is the status of a node's serfHealth check.
type AgentStatus struct{ Node, Status string }

// Agents lists the nodes that have an agent, as far as the token may read them.
func (c *Client) Agents(ctx context.Context, token secret.Token) ([]AgentStatus, error) {
	filter := "filter=" + url.QueryEscape(`CheckID == "`+registry.SerfCheckID+`"`)
	return get[[]AgentStatus](ctx, c, token, "list the nodes' agents",
		"/v1/health/state/any?"+c.inAllNamespaces()+filter)
}

// ReadsServices reports whether the token may read any service at all. The default
// namespace always has one to read: the servers' own. Another may be empty, so there the rule is asked about.
func (c *Client) ReadsServices(ctx context.Context, token secret.Token) (bool, error) {
	names, err := c.serviceNames(ctx, token, Stale)
	if err == nil && len(names) == 0 && !registry.SameNamespace(c.namespace, "") {
		lacking, err := c.Lacks(ctx, token, ReadOn(AnyName))
		return len(lacking) == 0, err
	}
	return len(names) > 0, err
}

// Repair writes rows to the catalog without touching the node's own row. The
// service may be nil.
func (c *Client) Repair(ctx context.Context, token secret.Token, node string, service json.RawMessage, checks []json.RawMessage) error {
	body, err := json.Marshal(struct {
		Node           string
		SkipNodeUpdate bool
		Service        json.RawMessage   `json:",omitempty"`
		Checks         []json.RawMessage `json:",omitempty"`
	}{node, true, service, checks})
	if err != nil {
		return err
	}
	return c.put(ctx, token, "write the agent's view to the catalog", "/v1/catalog/register", body)
}

// RegisterNode writes a node's own row, as the catalog once showed it, with some of its checks.
func (c *Client) RegisterNode(ctx context.Context, token secret.Token, row json.RawMessage, checks []json.RawMessage) error {
	var node struct {
		ID, Node, Address, Datacenter string
		TaggedAddresses, Locality     json.RawMessage   `json:",omitempty"`
		Meta, NodeMeta                json.RawMessage   `json:",omitempty"`
		Checks                        []json.RawMessage `json:",omitempty"`
	}
	if err := json.Unmarshal(row, &node); err != nil {
		return err
	}
	node.NodeMeta, node.Meta, node.Checks = node.Meta, nil, checks
	body, err := json.Marshal(node)
	if err != nil {
		return err
	}
	return c.put(ctx, token, "write the node to the catalog", "/v1/catalog/register", body)
}

var errNoID = errors.New("refusing a catalog deregister without an ID, which would delete the whole node")

// DeleteRow removes one service, with its checks, or one check from the catalog.
// It is idempotent for a token with node:write.
func (c *Client) DeleteRow(ctx context.Context, token secret.Token, node string, key registry.Key) error {
	request := api.CatalogDeregistration{Node: node}
	switch key.Kind {
	case registry.KindService:
		request.ServiceID = key.ID
	case registry.KindCheck:
		request.CheckID = key.ID
	}
	if request.ServiceID == "" && request.CheckID == "" {
		return errNoID
	}
	return c.deregister(ctx, token, &request)
}

var errNodeNotFailed = errors.New("refusing to delete a node whose agent is not failed")

// DeleteFailedNode removes a node with all its rows. It takes the reading that
// shows the node failed, so that no stray name or empty key can get here.
func (c *Client) DeleteFailedNode(ctx context.Context, token secret.Token, reading *registry.Catalog) error {
	if reading.Node == nil || reading.Serf() != registry.Critical {
		return errNodeNotFailed
	}
	// The reading may be seconds old, if the rest of it was slow.
	checks, err := c.nodeChecks(ctx, token, reading.Node.Name, string(Consistent))
	if err != nil {
		return err
	}
	if c.newCatalog(nodeServices{Node: reading.Node}, checks).Serf() != registry.Critical {
		return errNodeNotFailed
	}
	return c.deregister(ctx, token, &api.CatalogDeregistration{Node: reading.Node.Name})
}

func (c *Client) deregister(ctx context.Context, token secret.Token, request *api.CatalogDeregistration) error {
	ctx, cancel := under(ctx, token, requestTimeout)
	defer cancel()
	_, err := c.api.Catalog().Deregister(request, new(api.WriteOptions).WithContext(ctx))
	return explain("delete from the catalog", token, err)
}
