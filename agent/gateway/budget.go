package gateway

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/tokens/wait"

	"golang.org/x/sync/semaphore"
)

// A Consul agent allows one client address 200 connections, and the rest of
// regkeep uses up to 28: see consul.NewBudget.
const (
	maxUpstream = 160
	// maxRemote leaves slots for a key holder's requests that the agent answers itself, such as
	// heartbeats, while those for the servers are stuck.
	maxRemote = 157
	// maxShared leaves slots that only a key holder's short requests can take.
	maxShared          = 155
	maxBlocking        = 150
	maxKeyless         = 110
	maxKeylessBlocking = 100
	// maxIdle is what the two transports may keep open between them.
	maxIdle = 2 * 32
	// maxDrainRepeats bounds the blocking queries that a drain sends again, since
	// Consul still counts the connections of the originals.
	maxDrainRepeats = 4
)

// The bytes of large request bodies that may be in memory at once.
const (
	maxHolderBodies  = 8 << 20
	maxKeylessBodies = 4 << 20
)

const (
	// fullFor is how long a limit that refused a caller is reported.
	fullFor = time.Minute
	// A caller that gives up after minRefusedWait counts as refused; one that leaves sooner does not.
	minRefusedWait = time.Second
)

// limit is a semaphore that knows how much of it is taken, and when it last refused.
type limit struct {
	what      string // for messages
	semaphore *semaphore.Weighted
	taken     atomic.Int64
	refused   atomic.Pointer[time.Time]
}

func newLimit(size int64, what string) *limit {
	return &limit{what: what, semaphore: semaphore.NewWeighted(size)}
}

// acquire waits up to holdFor for n of each limit, in their order. Release is idempotent.
func acquire(ctx context.Context, n int64, limits ...*limit) (release func(), err error) {
	releaseAll := func(held []*limit) {
		for _, l := range held {
			l.taken.Add(-n)
			l.semaphore.Release(n)
		}
	}
	began := time.Now()
	waiting, cancel := context.WithTimeout(ctx, holdFor)
	defer cancel()
	for i, l := range limits {
		if l.semaphore.Acquire(waiting, n) != nil {
			releaseAll(limits[:i])
			if time.Since(began) >= minRefusedWait {
				l.refused.Store(new(time.Now()))
			}
			return nil, limitReached(l.what)
		}
		l.taken.Add(n)
	}
	return sync.OnceFunc(func() { releaseAll(limits) }), nil
}

// budget bounds the connections to Consul, and the memory for request bodies.
type budget struct {
	all, remote, shared, blocking, keyless, keylessBlocking, drainRepeats *limit
	holderBodies, keylessBodies                                           *limit
}

func newBudget() budget {
	requests := func(size int64, what string) *limit { return newLimit(size, fmt.Sprint(size, " ", what)) }
	memory := func(size int64, what string) *limit { return newLimit(size, fmt.Sprint(size>>20, " MiB of ", what)) }
	return budget{
		all:             requests(maxUpstream, "requests at the Consul agent"),
		remote:          requests(maxRemote, "requests that may wait for the Consul servers"),
		shared:          requests(maxShared, "requests that block or have no key"),
		blocking:        requests(maxBlocking, "blocking queries"),
		keyless:         requests(maxKeyless, "requests without the key"),
		keylessBlocking: requests(maxKeylessBlocking, "blocking queries without the key"),
		drainRepeats:    requests(maxDrainRepeats, "queries that are ended for a restart"),
		holderBodies:    memory(maxHolderBodies, "request bodies with the key"),
		keylessBodies:   memory(maxKeylessBodies, "request bodies without the key"),
	}
}

// forRequest lists the limits that a request counts against. The narrowest comes
// first, so that a request that waits holds nothing that others need more.
func (b budget) forRequest(holder, blocking bool) []*limit {
	switch {
	case holder && blocking:
		return []*limit{b.blocking, b.shared, b.remote, b.all}
	case holder:
		return []*limit{b.remote, b.all}
	case blocking:
		return []*limit{b.keylessBlocking, b.keyless, b.blocking, b.shared, b.remote, b.all}
	}
	return []*limit{b.keyless, b.shared, b.remote, b.all}
}

func (b budget) forBody(holder bool) *limit {
	if holder {
		return b.holderBodies
	}
	return b.keylessBodies
}

// nearlyFull is true when there is no room left for idle connections.
func (b budget) nearlyFull() bool { return b.all.taken.Load() > maxUpstream-maxIdle }

// LimitsReached describes each limit that has refused a caller in the last minute.
func (g *Gateway) LimitsReached() []string {
	var reached []string
	g.streams.mu.Lock()
	streamsFull := wait.Latest(g.streams.lastFull, g.grpc.conns.LastFull())
	g.streams.mu.Unlock()
	if time.Since(streamsFull) < fullFor {
		reached = append(reached, streamLimits)
	}
	if time.Since(g.http.conns.LastFull()) < fullFor {
		reached = append(reached, fmt.Sprintf("%d connections, or %d without the key", maxConnections, maxKeylessConnections))
	}
	b := g.budget
	for _, l := range []*limit{
		b.all, b.remote, b.shared, b.blocking, b.keyless, b.keylessBlocking, b.holderBodies, b.keylessBodies,
	} {
		if at := l.refused.Load(); at != nil && time.Since(*at) < fullFor {
			reached = append(reached, l.what)
		}
	}
	return reached
}
