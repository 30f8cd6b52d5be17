package consul

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"regkeep/tokens/wait"
)

// Budget bounds the requests that a process has open at the agent, which allows one address 200
// connections and counts all programs on loopback together. A request counts until the agent has
// answered it, also after its caller has given up. Clients may share a Budget.
//
// Each kind of request has a lane of its own, so that one kind that is stuck holds up no other.
type Budget struct {
	// The agent passes these on to the servers.
	tokens, logins, catalog, watches, leader *lane
	// The agent answers these itself.
	local, entries *lane
}

// NewBudget returns the budget of a daemon. Its lanes add up to 28, beside the gateway's 160.
func NewBudget() *Budget {
	return &Budget{
		tokens:  newLane(6, "questions about tokens"),
		logins:  newLane(2, "logins and logouts"),
		catalog: newLane(6, "requests for the servers"),
		watches: newLane(5, "blocking queries"), // two at a time, and those that reloads leave behind
		leader:  newLane(1, "questions about the leader"),
		local:   newLane(4, "requests about itself"),
		entries: newEntriesLane(),
	}
}

// NewCommandBudget returns the budget of a command that runs once, and may read every node.
func NewCommandBudget() *Budget {
	b := NewBudget()
	b.catalog = newLane(32, b.catalog.what)
	return b
}

// Size is the most requests that are open at once.
func (b *Budget) Size() (size int) {
	for _, l := range []*lane{b.tokens, b.logins, b.catalog, b.watches, b.leader, b.local, b.entries} {
		size += cap(l.places)
	}
	return size
}

// newTokenKey marks a request under a token that the agent may not have seen yet. Whatever
// the request is for, the agent must then ask the servers.
type newTokenKey struct{}

// uncountedKey marks a request that no running agent holds on to, and that must not wait for others.
type uncountedKey struct{}

// laneOf returns nil for a request that is not counted.
func (b *Budget) laneOf(req *http.Request) *lane {
	_, path, _ := strings.Cut(req.URL.Path, "/v1/") // the address may have a prefix
	index := req.URL.Query().Get("index")
	switch {
	case req.Context().Value(uncountedKey{}) != nil:
		return nil
	case req.Context().Value(newTokenKey{}) != nil:
		return b.tokens
	case strings.HasPrefix(path, "agent/token/"), strings.HasPrefix(path, "agent/") && req.Method == http.MethodGet:
		return b.local
	case strings.HasPrefix(path, "agent/"):
		return b.entries
	case path == "status/leader", path == noSessionPath:
		return b.leader
	case path == "acl/login", path == "acl/logout":
		return b.logins
	case strings.HasPrefix(path, "acl/"), strings.HasPrefix(path, "internal/acl/"):
		return b.tokens
	case index != "" && index != "0":
		return b.watches
	}
	return b.catalog
}

func (b *Budget) roundTrip(agent http.RoundTripper, req *http.Request) (*http.Response, error) {
	l := b.laneOf(req)
	if l == nil {
		return readWhole(agent, req)
	}
	// Logins have a pool of their own, whose idle connections nobody would close at a reload.
	req.Close = l == b.logins
	return l.roundTrip(agent, req)
}

// lane bounds one kind of request.
type lane struct {
	what      string // for messages
	places    chan struct{}
	abandoned wait.Abandoned
	// With inOrder, no request is sent while one is overdue.
	inOrder bool
	overdue atomic.Int32 // the open requests whose callers have given up
}

func newLane(size int, what string) *lane {
	return &lane{what: what, places: make(chan struct{}, size)}
}

// newEntriesLane is for the writes that take the agent's one lock. The agent carries out such a
// write even if its caller has gone, so a later one must not overtake it.
func newEntriesLane() *lane {
	return &lane{what: "writes", places: make(chan struct{}, 4), inOrder: true}
}

// notSent is the error of a request that was kept back. It is no sign that the agent is down,
// and so counts as a time-out.
type notSent struct{ error }

func (notSent) Timeout() bool   { return true }
func (e notSent) Unwrap() error { return e.error }

var errStalled = errors.New("the agent has not answered an earlier write yet, and no other is sent until it has; " +
	"see the agent's log")

// enter takes a place in the lane.
func (l *lane) enter(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	stalled := func() bool { return l.inOrder && l.overdue.Load() > 0 }
	if stalled() {
		return notSent{errStalled}
	}
	select {
	case l.places <- struct{}{}:
	case <-ctx.Done():
		return notSent{fmt.Errorf("%w: the agent has not answered %d earlier %s", ctx.Err(), cap(l.places), l.what)}
	}
	if stalled() {
		<-l.places
		return notSent{errStalled}
	}
	return nil
}

// roundTrip returns when the request's context ends, but the request keeps its place.
func (l *lane) roundTrip(agent http.RoundTripper, req *http.Request) (*http.Response, error) {
	caller := req.Context()
	if err := l.enter(caller); err != nil {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, err
	}
	type answer struct {
		resp *http.Response
		err  error
	}
	answers := make(chan answer, 1)
	go func() {
		ctx, finish := l.abandoned.Keep(caller)
		resp, err := readWhole(agent, req.WithContext(ctx)) //nolint:bodyclose // The body is in memory.
		finish(err == nil || errors.Is(err, ErrBlocked))
		<-l.places
		answers <- answer{resp, err}
	}()
	select {
	case a := <-answers:
		return a.resp, a.err
	case <-caller.Done():
	}
	l.overdue.Add(1)
	go func() {
		<-answers
		l.overdue.Add(-1)
	}()
	return nil, caller.Err()
}

// readWhole returns an answer whose connection is free again. It turns blockedAnswer into an error
// here, where the path is known.
func readWhole(agent http.RoundTripper, req *http.Request) (*http.Response, error) {
	resp, err := agent.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer func(body io.Closer) { _ = body.Close() }(resp.Body)
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode == http.StatusForbidden && bytes.HasPrefix(body, []byte(blockedAnswer)) {
		_, path, _ := strings.Cut(req.URL.EscapedPath(), "/v1/") // the address may have a prefix
		return nil, blocked("/v1/" + path)
	}
	resp.Body = io.NopCloser(bytes.NewReader(body))
	return resp, nil
}

// AwaitOverdue waits until the agent has answered every write that timed out. It is false if ctx ends first.
func (c *Client) AwaitOverdue(ctx context.Context) bool {
	const every = 20 * time.Millisecond
	writes := c.http.Transport.(transport).Budget.entries
	for writes.overdue.Load() > 0 && ctx.Err() == nil {
		wait.Sleep(ctx, every)
	}
	return ctx.Err() == nil
}
