package nomad

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/hashicorp/nomad/api"
	"golang.org/x/time/rate"

	"regkeep/tokens/wait"
)

const (
	longestWait = 5 * time.Minute
	queryGap    = time.Second
	// recheck is how long an answer is kept for an allocation outside the list.
	recheck = 5 * time.Minute
)

// Watch follows the local node's allocations with one stale blocking query. All
// of its requests are made in the background, so that a Nomad that hangs delays
// nothing else. What it holds may lag, so confirm it with Ask before acting on it.
type Watch struct {
	client           *Client
	node, datacenter string
	started          time.Time
	changed          func()
	wanted           wait.Signal
	stop             func()

	mu      sync.Mutex
	nodes   []Node
	err     error
	listed  map[string]string // nil until the first answer or failure
	missing []string
	answers map[string]Answer
}

// Watch starts following a Consul node. changed must not block.
func (c *Client) Watch(ctx context.Context, consulNode, datacenter string, changed func()) *Watch {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	watch := &Watch{
		client: c, node: consulNode, datacenter: datacenter, started: time.Now(), changed: changed,
		wanted: wait.NewSignal(), stop: func() { cancel(); running.Wait() },
	}
	running.Go(func() { watch.follow(ctx) })
	running.Go(func() { watch.lookUpMissing(ctx) })
	return watch
}

// Stop ends the queries and waits for them.
func (w *Watch) Stop() { w.stop() }

// Latest returns what is known without asking. An allocation that Nomad has not
// been asked about yet is left out, and asked about soon.
func (w *Watch) Latest(allocationIDs []string) *NodeReport {
	w.mu.Lock()
	defer w.mu.Unlock()
	report := &NodeReport{Nodes: w.nodes, NodeErr: w.err, Allocations: map[string]Answer{}}
	w.missing = nil
	for _, id := range allocationIDs {
		if status := w.listed[id]; status != "" {
			report.Allocations[id] = Answer{Status: status}
			continue
		}
		w.missing = append(w.missing, id)
		if answer, ok := w.answers[id]; ok {
			report.Allocations[id] = answer
		} else if w.listed != nil {
			w.wanted.Notify()
		}
	}
	return report
}

// Known is Latest for every allocation that Nomad has spoken of. It causes no request.
func (w *Watch) Known() *NodeReport {
	w.mu.Lock()
	defer w.mu.Unlock()
	report := &NodeReport{Nodes: w.nodes, NodeErr: w.err, Allocations: map[string]Answer{}}
	maps.Copy(report.Allocations, w.answers)
	for id, status := range w.listed {
		report.Allocations[id] = Answer{Status: status}
	}
	return report
}

func (w *Watch) lookUpMissing(ctx context.Context) {
	limiter := rate.NewLimiter(rate.Every(queryGap), 1)
	for limiter.Wait(ctx) == nil {
		select {
		case <-ctx.Done():
			return
		case <-w.wanted:
		case <-time.After(recheck):
		}
		w.mu.Lock()
		missing := slices.DeleteFunc(slices.Clone(w.missing), func(id string) bool { return w.listed[id] != "" })
		w.mu.Unlock()
		if len(missing) == 0 {
			continue
		}
		report := w.client.Ask(ctx, w.node, w.datacenter, missing)
		w.mu.Lock()
		w.answers = report.Allocations
		if report.NodeErr == nil {
			w.nodes = report.Nodes
		}
		w.mu.Unlock()
		w.changed()
	}
}

func (w *Watch) follow(ctx context.Context) {
	retry := backoff.NewExponentialBackOff(backoff.WithMaxInterval(time.Minute), backoff.WithMaxElapsedTime(0))
	for ctx.Err() == nil {
		err := w.followNode(ctx, retry.Reset)
		if ctx.Err() != nil {
			return
		}
		w.mu.Lock()
		w.nodes, w.err, w.listed = nil, err, map[string]string{}
		w.mu.Unlock()
		w.changed()
		wait.Sleep(ctx, retry.NextBackOff())
	}
}

// unanswered reports whether a request failed with no word from Nomad. A proxy says 502 or 504 for that.
func unanswered(err error) bool {
	if answer, answered := errors.AsType[*answerError](err); answered {
		return answer.status == http.StatusBadGateway || answer.status == http.StatusGatewayTimeout
	}
	return err != nil
}

// followNode finds the node and follows it until something fails.
func (w *Watch) followNode(ctx context.Context, answered func()) error {
	nodes, err := w.client.Nodes(ctx, w.node, w.datacenter)
	if err != nil {
		return err
	}
	if len(nodes) == 0 {
		return fmt.Errorf("no Nomad client names %q in %q as its Consul node; check -nomad-addr", w.node, w.datacenter)
	}
	node := nodes[max(0, slices.IndexFunc(nodes, func(n Node) bool { return n.Status == Ready }))]
	limiter := rate.NewLimiter(rate.Every(queryGap), 2)
	var index uint64
	limit := wait.QueryLimit{Longest: longestWait}
	for {
		if err := limiter.Wait(ctx); err != nil {
			return err
		}
		options := api.QueryOptions{AllowStale: true, WaitIndex: index}
		if index != 0 {
			options.WaitTime = min(wait.QueryTime(ctx, w.started), limit.Wait())
		}
		sent := time.Now()
		list, next, err := query[[]allocation](ctx, w.client.api, allocationsPath(node.ID), options)
		if index != 0 && unanswered(err) && limit.Lost(time.Since(sent)) {
			index = 0 // a plain read shows whether anything is wrong
			continue
		}
		limit.Ended(err)
		if err != nil {
			return err
		}
		listed := make(map[string]string, len(list))
		for _, a := range list {
			listed[a.ID] = a.ClientStatus
		}
		w.mu.Lock()
		if index == 0 {
			w.nodes = nodes
		}
		w.err, w.listed = nil, listed
		w.mu.Unlock()
		index = max(next, 1)
		answered()
		w.wanted.Notify()
		w.changed()
	}
}
