package gateway

import (
	"context"
	"net/http"
	"sync"
	"time"
)

// A Consul agent allows one client address 200 connections, and the rest of
// regkeep uses up to about 20.
const (
	maxUpstream = 160
	maxBlocking = 150
	// maxIdle is what the two transports may keep open between them.
	maxIdle = 2 * 32
	// maxWakes bounds the second askings of a drain, since Consul still counts
	// the connections of the first.
	maxWakes = 4
)

// places is a semaphore that shows how much of it is taken.
type places chan struct{}

func (p places) take(ctx context.Context) error {
	select {
	case p <- struct{}{}:
		return nil
	default:
	}
	select {
	case p <- struct{}{}:
		return nil
	case <-ctx.Done():
	case <-time.After(holdFor):
	}
	return refusal{http.StatusTooManyRequests, busy, "too many requests are open at the Consul agent; try again"}
}

func (p places) give() { <-p }

// budget bounds the connections to Consul.
type budget struct{ all, blocking, wakes places }

func newBudget() budget {
	return budget{make(places, maxUpstream), make(places, maxBlocking), make(places, maxWakes)}
}

// take waits for a place, first in the lane if there is one. Release is idempotent.
func (b budget) take(ctx context.Context, lane places) (release func(), err error) {
	leaveLane := func() {}
	if lane != nil {
		if err := lane.take(ctx); err != nil {
			return nil, err
		}
		leaveLane = lane.give
	}
	if err := b.all.take(ctx); err != nil {
		leaveLane()
		return nil, err
	}
	return sync.OnceFunc(func() { b.all.give(); leaveLane() }), nil
}

// crowded is true when there is no room left for idle connections.
func (b budget) crowded() bool { return len(b.all) > maxUpstream-maxIdle }
