package consul

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
	"golang.org/x/time/rate"

	"regkeep/registry"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	blockFor = 10 * time.Minute // the longest wait that Consul allows
	// blockLimit allows for the sixteenth that Consul adds as jitter.
	blockLimit = blockFor + blockFor/16 + requestTimeout
	queryGap   = time.Second
	queryBurst = 3
	// spreadPerMember paces the repairs after a restore: 30 s for 5,000 nodes.
	spreadPerMember = 6 * time.Millisecond
)

// Watch mirrors one node's catalog rows under one token, with two stale blocking
// queries. Its copy may lag, and so only ever prompts a consistent read.
type Watch struct {
	client  *Client
	token   secret.Token
	node    string
	spread  time.Duration
	changed func()
	stop    func()

	mu      sync.Mutex
	rows    *nodeServices
	checks  *[]*registry.Check
	catalog *registry.Catalog // made of those two; nil until both are read
	errs    [2]error
}

// Watch starts the queries. changed is called after each answer or failure and
// must not block.
func (c *Client) Watch(ctx context.Context, token secret.Token, self Self, changed func()) *Watch {
	node := self.Node
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	w := &Watch{client: c, token: token, node: node, spread: time.Duration(self.Members) * spreadPerMember, changed: changed, stop: func() { cancel(); running.Wait() }}
	running.Go(func() { follow(ctx, w, 0, servicesPath(node), func(v *nodeServices) { w.rows = v; w.publish() }) })
	running.Go(func() { follow(ctx, w, 1, checksPath(node), func(v *[]*registry.Check) { w.checks = v; w.publish() }) })
	return w
}

// publish needs mu.
func (w *Watch) publish() {
	if w.rows != nil && w.checks != nil {
		w.catalog = newCatalog(*w.rows, *w.checks)
	}
}

// Stop ends the queries and waits for them.
func (w *Watch) Stop() { w.stop() }

// Latest returns the copy, and why it may be out of date. Both are nil before
// the first answer.
func (w *Watch) Latest() (*registry.Catalog, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.errs[0] != nil {
		return w.catalog, w.errs[0]
	}
	return w.catalog, w.errs[1]
}

// Refresh makes a consistent read, which also replaces each half of the copy unless
// its query answered meanwhile. One of them may have slept through a restore.
func (w *Watch) Refresh(ctx context.Context) (*registry.Catalog, error) {
	w.mu.Lock()
	rows, checks := w.rows, w.checks
	w.mu.Unlock()
	catalog, err := w.client.Catalog(ctx, w.token, w.node, Consistent)
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.rows == rows {
		w.rows = &nodeServices{Node: catalog.Node, Services: catalog.Services}
	}
	if w.checks == checks {
		w.checks = new(catalog.Checks)
	}
	w.publish()
	w.errs = [2]error{}
	return catalog, nil
}

// follow runs one blocking query until ctx ends. store is called under w.mu.
func follow[T any](ctx context.Context, w *Watch, slot int, path string, store func(*T)) {
	limiter := rate.NewLimiter(rate.Every(queryGap), queryBurst)
	retry := backoff.NewExponentialBackOff(backoff.WithMaxInterval(20*time.Second), backoff.WithMaxElapsedTime(0))
	// A snapshot restore sets the index back, and a query that waits for the old
	// one would sleep through it. So a query blocks only on an index that it has
	// just been given, and only if that index was news.
	var index, latest uint64
	for blocked := false; ; {
		if blocked || index == 0 {
			if delay := limiter.Reserve().Delay(); delay > 0 {
				index = 0
				wait.Sleep(ctx, delay)
			}
		}
		blocked = index != 0
		var value T
		before := latest
		err := call(ctx, w.token, "watch the catalog", blockLimit, func(ctx context.Context) error {
			answer, header, err := w.client.send(ctx, http.MethodGet, fmt.Sprintf("%s?stale&index=%d&wait=%s", path, index, blockFor), nil)
			if err != nil {
				return err
			}
			next, err := strconv.ParseUint(header.Get("X-Consul-Index"), 10, 64)
			if err != nil || json.Unmarshal(answer, &value) != nil {
				return errNotConsul
			}
			if latest = max(next, 1); latest == index {
				index = 0
			} else {
				index = latest
			}
			return nil
		})
		if ctx.Err() != nil {
			return
		}
		// Every node learns of a restore at the same instant, and may have all its
		// rows to repair. Each keeps the news back for a while, and then reads again.
		if latest < before && w.spread > 0 {
			index = 0
			wait.Sleep(ctx, rand.N(w.spread))
			continue
		}
		w.mu.Lock()
		if w.errs[slot] = err; err == nil {
			store(&value)
		}
		w.mu.Unlock()
		w.changed()
		if err == nil {
			retry.Reset()
			continue
		}
		index = 0
		wait.Sleep(ctx, retry.NextBackOff())
	}
}
