package consul

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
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
	// longestWait bounds how long a query can sleep through a snapshot restore.
	longestWait = 50 * time.Second
	// Each answer has all of the node's rows, so the least gap between two queries
	// grows with their number, from queryGap up to longestWait.
	queryGap   = time.Second
	gapPerRow  = 10 * time.Millisecond
	queryBurst = 3
	// spreadPerMember paces the repairs after a restore: 30 s for 5,000 nodes.
	spreadPerMember = 6 * time.Millisecond
)

// queryID says which of a Watch's two queries is meant.
type queryID int

const (
	servicesQuery queryID = iota
	checksQuery
)

// Watch mirrors one node's catalog rows with two stale blocking queries. Its copy
// may lag, and so only ever prompts a consistent read.
type Watch struct {
	client  *Client
	node    string
	started time.Time
	spread  time.Duration
	changed func()
	stop    func()

	mu      sync.Mutex
	token   secret.Token
	rows    *nodeServices
	checks  *[]*registry.Check
	catalog *registry.Catalog // made of those two; nil until both are read
	errs    [2]error
	paused  [2]bool // the query is waiting out a long gap, and so misses changes
	news    [2]bool // the query has answered or failed since TakeNews
}

// Watch starts the queries. changed is called after each answer or failure and
// must not block.
func (c *Client) Watch(ctx context.Context, token secret.Token, self Self, changed func()) *Watch {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	w := &Watch{
		client: c, token: token, node: self.Node, started: time.Now(), spread: time.Duration(self.Members) * spreadPerMember,
		changed: changed, stop: func() { cancel(); running.Wait() },
	}
	running.Go(func() {
		follow(ctx, w, servicesQuery, servicesPath(w.node), func(v *nodeServices) { w.rows = v; w.publish() })
	})
	running.Go(func() {
		follow(ctx, w, checksQuery, c.checksPath(w.node), func(v *[]*registry.Check) { w.checks = v; w.publish() })
	})
	return w
}

// Use sets the token for later requests, and reports whether it is another one.
// The copy was filtered for the old token, so the caller should Refresh. Queries
// in flight are left to end by themselves, and their answers are read again.
func (w *Watch) Use(token secret.Token) (changed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	changed, w.token = w.token != token, token
	return changed
}

func (w *Watch) currentToken() secret.Token {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.token
}

// publish needs mu.
func (w *Watch) publish() {
	if w.rows != nil && w.checks != nil {
		w.catalog = w.client.newCatalog(*w.rows, *w.checks)
	}
}

// Stop ends the queries and waits for them.
func (w *Watch) Stop() { w.stop() }

// Latest returns the copy, and why it may be out of date. Both are nil before
// the first answer.
func (w *Watch) Latest() (*registry.Catalog, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.catalog, cmp.Or(w.errs[servicesQuery], w.errs[checksQuery])
}

// Behind reports whether the copy may lack changes for more than a second, because a
// query of a large node is being paced.
func (w *Watch) Behind() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.paused[servicesQuery] || w.paused[checksQuery]
}

// TakeNews says which kinds of row have had an answer or a failure since the last
// call. The copy's other rows may be much older.
func (w *Watch) TakeNews() (kinds []registry.Kind) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for id, kind := range []registry.Kind{servicesQuery: registry.KindService, checksQuery: registry.KindCheck} {
		if w.news[id] {
			kinds = append(kinds, kind)
		}
	}
	w.news = [2]bool{}
	return kinds
}

// pause returns how long a query has to wait for its turn.
func (w *Watch) pause(id queryID, limiter *rate.Limiter) time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	gap := queryGap
	if w.catalog != nil {
		gap = min(max(time.Duration(len(w.catalog.Services)+len(w.catalog.Checks))*gapPerRow, queryGap), longestWait)
	}
	limiter.SetLimit(rate.Every(gap))
	delay := limiter.Reserve().Delay()
	w.paused[id] = delay > queryGap
	return delay
}

// Refresh makes a consistent read, which also replaces each half of the copy unless
// its query answered meanwhile. One of them may have slept through a restore.
func (w *Watch) Refresh(ctx context.Context) (*registry.Catalog, error) {
	w.mu.Lock()
	rows, checks, token := w.rows, w.checks, w.token
	w.mu.Unlock()
	catalog, err := w.client.Catalog(ctx, token, w.node, Consistent)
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

// query sends one blocking query, which with index 0 is a plain read, and returns
// the index of its answer.
func query[T any](ctx context.Context, w *Watch, token secret.Token, path string, index uint64, block time.Duration) (value T, next uint64, err error) {
	ctx, cancel := under(ctx, token, block+block/16+requestTimeout) // Consul adds up to a sixteenth as jitter
	defer cancel()
	answer, header, err := w.client.send(ctx, http.MethodGet, fmt.Sprintf("%sstale&index=%d&wait=%s", path, index, block), nil)
	if err == nil {
		next, err = strconv.ParseUint(header.Get("X-Consul-Index"), 10, 64)
		if err != nil || json.Unmarshal(answer, &value) != nil {
			err = errNotConsul
		}
	}
	return value, max(next, 1), explain("watch the catalog", token, err)
}

// unanswered reports whether a request failed with no word from Consul. A proxy says 502 or 504 for that.
func unanswered(err error) bool {
	if answer, answered := errors.AsType[*answerError](err); answered {
		return answer.status == http.StatusBadGateway || answer.status == http.StatusGatewayTimeout
	}
	return err != nil
}

// follow runs one blocking query until ctx ends. store is called under w.mu.
func follow[T any](ctx context.Context, w *Watch, id queryID, path string, store func(*T)) {
	limiter := rate.NewLimiter(rate.Every(queryGap), queryBurst)
	retry := backoff.NewExponentialBackOff(backoff.WithMaxInterval(20*time.Second), backoff.WithMaxElapsedTime(0))
	// A snapshot restore sets the index back, and a query that waits for the old
	// one would sleep through it. So a query blocks only on an index that it has
	// just been given.
	var index, latest uint64
	limit := wait.QueryLimit{Longest: longestWait}
	for blocked := false; ; {
		if blocked || index == 0 {
			if delay := w.pause(id, limiter); delay > 0 {
				index = 0
				wait.Sleep(ctx, delay)
			}
		}
		blocked = index != 0
		var block time.Duration
		if blocked {
			block = min(wait.QueryTime(ctx, w.started), limit.Wait())
		}
		token, sent := w.currentToken(), time.Now()
		value, next, err := query[T](ctx, w, token, path, index, block)
		if ctx.Err() != nil {
			return
		}
		if blocked && unanswered(err) && limit.Lost(time.Since(sent)) {
			index = 0 // a plain read shows whether anything is wrong
			continue
		}
		limit.Ended(err)
		if err == nil {
			wentBack := next < latest
			latest = next
			// Every node learns of a restore at the same instant, and may have all its
			// rows to repair. So each waits a random time, and then reads again.
			if wentBack && w.spread > 0 {
				index = 0
				wait.Sleep(ctx, rand.N(w.spread))
				continue
			}
		}
		w.mu.Lock()
		current := token == w.token
		if current {
			w.errs[id], w.news[id] = err, true
		}
		if current && err == nil {
			store(&value)
			w.paused[id] = false
		}
		w.mu.Unlock()

		switch {
		case !current:
			index = 0
			continue
		case err != nil:
			index = 0
			w.changed()
			wait.Sleep(ctx, retry.NextBackOff())
			continue
		case next == index && time.Since(sent) < block:
			index = 0 // a restore wakes a query early, with the old answer
		default:
			index = next
		}
		retry.Reset()
		w.changed()
	}
}
