package nomad

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"
)

const parallel = 8

// Witness is safe for concurrent use.
type Witness struct {
	client *api.Client
	// localID names the local Nomad client, which saves searching for it.
	localID string

	mu        sync.Mutex
	linked    map[string][]string // lower-case Consul node to Nomad node IDs
	found     map[string][]string // the same, from searches
	surveyed  bool
	surveyErr error
}

// New makes a witness without contacting Nomad. localNodeID may be empty.
func New(client *api.Client, localNodeID string) *Witness {
	return &Witness{client: client, localID: localNodeID, linked: map[string][]string{}, found: map[string][]string{}}
}

// Survey links every Nomad client to its Consul node, one request each. It is
// for a run over many nodes, where a search for each would be quadratic.
func (w *Witness) Survey(ctx context.Context) {
	stubs, _, err := query[[]Node](ctx, w.client, "/v1/nodes", api.QueryOptions{})
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallel)
	for _, stub := range stubs {
		group.Go(func() error {
			node, err := w.node(ctx, stub.ID)
			if err == nil && node.ID != "" {
				name := strings.ToLower(node.Attributes.ConsulNode)
				w.mu.Lock()
				defer w.mu.Unlock()
				w.linked[name] = append(w.linked[name], node.ID)
			}
			return err
		})
	}
	err = errors.Join(err, group.Wait())
	w.mu.Lock()
	defer w.mu.Unlock()
	w.surveyed, w.surveyErr = true, err
}

// node returns the zero Node for one that Nomad has forgotten.
func (w *Witness) node(ctx context.Context, id string) (Node, error) {
	node, _, err := query[Node](ctx, w.client, "/v1/node/"+url.PathEscape(id), api.QueryOptions{})
	if answer, ok := errors.AsType[*answerError](err); ok && answer.text == "node not found" {
		return Node{}, nil
	}
	return node, err
}

// candidates returns the IDs of the Nomad clients that may run on a Consul node.
func (w *Witness) candidates(ctx context.Context, consulNode string) ([]string, error) {
	w.mu.Lock()
	ids, surveyed, err := w.linked[strings.ToLower(consulNode)], w.surveyed, w.surveyErr
	w.mu.Unlock()
	if surveyed {
		return ids, err
	}
	stubs, _, err := query[[]Node](ctx, w.client, "/v1/nodes", api.QueryOptions{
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
func (w *Witness) Nodes(ctx context.Context, consulNode, datacenter string) ([]Node, error) {
	if w.localID != "" {
		switch node, err := w.node(ctx, w.localID); {
		case err != nil:
			return nil, err
		case node.runsOn(consulNode, datacenter):
			return []Node{node}, nil
		}
	}
	// A search makes a Nomad server go through every node. So what it found is
	// kept for as long as one of those is ready, through outages too.
	name := strings.ToLower(consulNode)
	w.mu.Lock()
	ids := w.found[name]
	w.mu.Unlock()
	nodes, err := w.nodesOf(ctx, ids, consulNode, datacenter)
	if err != nil || slices.ContainsFunc(nodes, func(n Node) bool { return n.Status == Ready }) {
		return nodes, err
	}
	if ids, err = w.candidates(ctx, consulNode); err != nil {
		return nil, err
	}
	w.mu.Lock()
	if !w.surveyed {
		w.found[name] = ids
	}
	w.mu.Unlock()
	return w.nodesOf(ctx, ids, consulNode, datacenter)
}

func (w *Witness) nodesOf(ctx context.Context, ids []string, consulNode, datacenter string) ([]Node, error) {
	var nodes []Node
	for _, id := range ids {
		node, err := w.node(ctx, id)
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

// Ask gets fresh testimony on a Consul node and some of its allocations.
func (w *Witness) Ask(ctx context.Context, consulNode, datacenter string, allocationIDs []string) *Testimony {
	t := &Testimony{Allocations: map[string]Answer{}}
	t.Nodes, t.NodeErr = w.Nodes(ctx, consulNode, datacenter)
	listed := map[string]string{}
	if len(allocationIDs) > 1 {
		for _, node := range t.Nodes {
			// The list only saves lookups, so its failure is none.
			list, _, _ := query[[]allocation](ctx, w.client, allocationsPath(node.ID), api.QueryOptions{})
			for _, a := range list {
				listed[a.ID] = a.ClientStatus
			}
		}
	}
	_, refused := errors.AsType[*answerError](t.NodeErr)
	unreachable := t.NodeErr != nil && !refused
	answers := make([]Answer, len(allocationIDs))
	var group errgroup.Group
	group.SetLimit(parallel)
	for i, id := range allocationIDs {
		switch {
		case listed[id] != "":
			answers[i].Status = listed[id]
		case unreachable:
			answers[i].Err = t.NodeErr
		default:
			group.Go(func() error { answers[i] = lookUp(ctx, w.client, id); return nil })
		}
	}
	_ = group.Wait()
	for i, id := range allocationIDs {
		t.Allocations[id] = answers[i]
	}
	return t
}
