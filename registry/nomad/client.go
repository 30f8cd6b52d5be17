package nomad

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"
)

const parallel = 8

// Client reads nodes and allocations from Nomad. It is safe for concurrent use.
type Client struct {
	api *api.Client
	// localID names the local Nomad client, which saves searching for it.
	localID string

	mu        sync.Mutex
	linked    map[string][]string // lower-case Consul node to Nomad node IDs
	found     map[string][]string // the same, from searches
	surveyed  bool
	surveyErr error
}

// New makes a client without contacting Nomad. localNodeID may be empty.
func New(client *api.Client, localNodeID string) *Client {
	return &Client{api: client, localID: localNodeID, linked: map[string][]string{}, found: map[string][]string{}}
}

// Survey links every Nomad client to its Consul node, one request each. It is
// for a run over many nodes, where a search for each would be quadratic.
func (c *Client) Survey(ctx context.Context) {
	stubs, _, err := query[[]Node](ctx, c.api, "/v1/nodes", api.QueryOptions{})
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallel)
	for _, stub := range stubs {
		group.Go(func() error {
			node, err := c.node(ctx, stub.ID)
			if err == nil && node.ID != "" {
				name := strings.ToLower(node.Attributes.ConsulNode)
				c.mu.Lock()
				defer c.mu.Unlock()
				c.linked[name] = append(c.linked[name], node.ID)
			}
			return err
		})
	}
	err = errors.Join(err, group.Wait())
	c.mu.Lock()
	defer c.mu.Unlock()
	c.surveyed, c.surveyErr = true, err
}

func (c *Client) node(ctx context.Context, id string) (Node, error) { return c.NodeIn(ctx, "", id) }

// NodeIn returns the zero Node for one that Nomad has forgotten. The empty region is the client's own.
func (c *Client) NodeIn(ctx context.Context, region, id string) (Node, error) {
	node, _, err := query[Node](ctx, c.api, "/v1/node/"+url.PathEscape(id), api.QueryOptions{Region: region})
	if answer, ok := errors.AsType[*answerError](err); ok && answer.text == "node not found" {
		return Node{}, nil
	}
	return node, err
}

// candidates returns the IDs of the Nomad clients that may run on a Consul node.
func (c *Client) candidates(ctx context.Context, consulNode string) ([]string, error) {
	c.mu.Lock()
	ids, surveyed, err := c.linked[strings.ToLower(consulNode)], c.surveyed, c.surveyErr
	c.mu.Unlock()
	if surveyed {
		return ids, err
	}
	stubs, _, err := query[[]Node](ctx, c.api, "/v1/nodes", api.QueryOptions{
		AllowStale: true,
		Filter:     `Attributes["unique.consul.name"] == ` + strconv.Quote(consulNode),
	})
	if len(stubs) > parallel { // an old Nomad ignores the filter
		stubs = slices.DeleteFunc(stubs, func(n Node) bool { return !strings.EqualFold(n.Name, consulNode) })
	}
	for _, stub := range stubs {
		ids = append(ids, stub.ID)
	}
	return ids, err
}

// Nodes returns the Nomad clients that name a Consul node as theirs.
func (c *Client) Nodes(ctx context.Context, consulNode, datacenter string) ([]Node, error) {
	if c.localID != "" {
		switch node, err := c.node(ctx, c.localID); {
		case err != nil:
			return nil, err
		case node.runsOn(consulNode, datacenter):
			return []Node{node}, nil
		}
	}
	// A search makes a Nomad server go through every node. So what it found is
	// kept for as long as one of those is ready, through outages too.
	name := strings.ToLower(consulNode)
	c.mu.Lock()
	ids := c.found[name]
	c.mu.Unlock()
	nodes, err := c.nodesOf(ctx, ids, consulNode, datacenter)
	if err != nil || slices.ContainsFunc(nodes, func(n Node) bool { return n.Status == Ready }) {
		return nodes, err
	}
	ids, err = c.candidates(ctx, consulNode)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	if !c.surveyed {
		c.found[name] = ids
	}
	c.mu.Unlock()
	return c.nodesOf(ctx, ids, consulNode, datacenter)
}

func (c *Client) nodesOf(ctx context.Context, ids []string, consulNode, datacenter string) ([]Node, error) {
	var nodes []Node
	for _, id := range ids {
		node, err := c.node(ctx, id)
		if err != nil {
			return nil, err
		}
		if node.runsOn(consulNode, datacenter) {
			nodes = append(nodes, node)
		}
	}
	return nodes, nil
}

func allocationsPath(nodeID string) string {
	return "/v1/node/" + url.PathEscape(nodeID) + "/allocations"
}

// Ask asks Nomad now about a Consul node and some of its allocations.
func (c *Client) Ask(ctx context.Context, consulNode, datacenter string, allocationIDs []string) *NodeReport {
	report := &NodeReport{Allocations: map[string]Answer{}}
	report.Nodes, report.NodeErr = c.Nodes(ctx, consulNode, datacenter)
	listed := map[string]string{}
	if len(allocationIDs) > 1 {
		for _, node := range report.Nodes {
			// The list only saves lookups, so its failure is ignored.
			list, _, _ := query[[]allocation](ctx, c.api, allocationsPath(node.ID), api.QueryOptions{})
			for _, a := range list {
				listed[a.ID] = a.ClientStatus
			}
		}
	}
	_, refused := errors.AsType[*answerError](report.NodeErr)
	unreachable := report.NodeErr != nil && !refused
	answers := make([]Answer, len(allocationIDs))
	var group errgroup.Group
	group.SetLimit(parallel)
	for i, id := range allocationIDs {
		switch {
		case listed[id] != "":
			answers[i].Status = listed[id]
		case unreachable:
			answers[i].Err = report.NodeErr
		default:
			group.Go(func() error { answers[i] = lookUp(ctx, c.api, id); return nil })
		}
	}
	_ = group.Wait()
	for i, id := range allocationIDs {
		report.Allocations[id] = answers[i]
	}
	return report
}

// Lacks returns the policy rules that the token is missing.
func (c *Client) Lacks(ctx context.Context) (rules []string, err error) {
	for _, probe := range []struct{ rule, path, namespace string }{
		{`node { policy = "read" }`, "/v1/nodes", ""},
		// Only a rule for every namespace covers one that does not exist.
		{`namespace "*" { capabilities = ["read-job"] }`, "/v1/allocations", "no-such-namespace-7f3a"},
	} {
		_, _, err := query[[]struct{}](ctx, c.api, probe.path, api.QueryOptions{Namespace: probe.namespace, PerPage: 1, AllowStale: true})
		if answer, ok := errors.AsType[*answerError](err); ok && answer.status == http.StatusForbidden {
			rules = append(rules, probe.rule)
		} else if err != nil {
			return nil, err
		}
	}
	return rules, nil
}

// Version returns the Nomad version that a client runs, or "".
func (c *Client) Version(ctx context.Context, nodeID string) string {
	node, _, _ := query[Node](ctx, c.api, "/v1/node/"+nodeID, api.QueryOptions{AllowStale: true})
	return node.Attributes.Version
}

// Now returns the time by the clock of the Nomad agent that answers. It is zero if that does not say.
func (c *Client) Now(ctx context.Context) time.Time {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	address := strings.TrimSuffix(c.api.Address(), "/") + "/v1/status/leader"
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return time.Time{}
	}
	response, err := c.api.Raw().Do(request)
	if err != nil {
		return time.Time{}
	}
	defer func() { _ = response.Body.Close() }()
	now, _ := http.ParseTime(response.Header.Get("Date"))
	return now
}
