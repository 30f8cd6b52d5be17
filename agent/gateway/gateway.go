// Package gateway is a reverse proxy to the local Consul agent that swaps a key,
// which never changes, for the current token.
//
// A request goes one of three ways. If its token is the key and it is for an
// endpoint known not to give tokens away, it is lent the current token and
// regkeep's client certificate and password. If its token is anything else it passes as it
// came, with nothing of regkeep's. The rest is refused. The key is taken out of
// every request, and the token is put in last, just before the request is sent.
//
// Bodies are read whole first, so that a request whose token died on the way can
// be sent again under the next one. Every request to Consul takes a slot in a
// budget that stays below the agent's limit for one client address, and
// neither blocking queries nor callers without the key can take all the slots.
// A request keeps its slot until Consul has answered, even if its caller has gone.
// The same goes for connections from callers, and for the memory that bodies take.
//
// Each named token has a key file of its own, and a key is swapped for that token alone.
// Only the keys that are in a file now count. One that leaves it is refused, and its open
// blocking queries and streams end.
// An Extender may have a workload's expired token swapped too, for single requests.
//
// A second listener serves Envoy's gRPC streams, with the same keys. A stream keeps the token that
// it began with. When that is replaced, the gateway ends its streams a few at a time, and Envoy comes back.
//
// A Gateway and its listener last as long as the process; a reload only replaces
// the Backend and the named tokens.
package gateway

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/connect"
	"regkeep/agent/internal/crowd"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// OutcomeHeader is on every answer, and says which way the request went.
const OutcomeHeader = "X-Regkeep-Gateway"

const (
	maxParameters = 200 // in a query
	// holdFor is the longest wait for a key file, a token or a slot in the budget.
	holdFor  = 10 * time.Second
	holdPoll = 10 * time.Millisecond
)

// Tokens supplies the token that is lent. Neither method may block.
type Tokens interface {
	// Current is false while there is no living token. Without ACLs it gives the
	// zero token and true.
	Current() (secret.Token, bool)
	// Suspect says that Consul did not know the current token.
	Suspect()
	// TimeLeft is how long a replaced token is kept if nothing else needs it.
	TimeLeft(secret.Token) time.Duration
}

// Backend is the part of a gateway that a reload replaces.
type Backend struct {
	// Own carries regkeep's client certificate and password; Anonymous does not.
	Own, Anonymous connect.Endpoint
}

// CloseIdle closes the connections that are not in use.
func (b *Backend) CloseIdle() {
	b.Own.Transport.CloseIdleConnections()
	b.Anonymous.Transport.CloseIdleConnections()
}

// Gateway is the proxy, and a prometheus.Collector of its own metrics.
type Gateway struct {
	logger    hclog.Logger
	backend   atomic.Pointer[Backend]
	named     atomic.Pointer[[]lender]
	long      longCalls
	extender  Extender // may be nil
	budget    budget
	abandoned wait.Abandoned
	counts    counts
	buffers   bufferPool
	// http is the listener for Consul's API, and grpc the one for Envoy.
	http, grpc door
	mesh       Mesh // nil without the second
	streams    streamSet

	started  time.Time
	stopping context.Context // ends when the drain begins
	stop     context.CancelFunc
}

// New returns a gateway that is not yet serving, and lends nothing until UseNamed is called.
func New(backend Backend, logger hclog.Logger) *Gateway {
	g := &Gateway{logger: logger, budget: newBudget(), counts: newCounts(), started: time.Now()}
	g.http.conns = crowd.New(crowd.Limits{Open: maxConnections, Untrusted: maxKeylessConnections, Stall: stallLimit})
	g.grpc.conns = crowd.New(crowd.Limits{Open: maxStreams + spareConnections, Untrusted: maxPassedStreams + spareConnections, Stall: stallLimit})
	g.long.open, g.streams.open, g.streams.leaveBy = map[*call]context.CancelCauseFunc{}, map[*stream]bool{}, map[secret.Token]time.Time{}
	g.backend.Store(&backend)
	g.named.Store(&[]lender{})
	g.stopping, g.stop = context.WithCancel(context.Background())
	return g
}

// Use sends later requests to another backend. Those in flight are left alone.
func (g *Gateway) Use(backend Backend) { g.backend.Swap(&backend).CloseIdle() }

// waitUntil waits up to holdFor until ready is true, and reports whether it became so.
func (g *Gateway) waitUntil(ctx context.Context, ready func() bool) bool {
	for end := time.Now().Add(holdFor); !ready(); time.Sleep(holdPoll) {
		if ctx.Err() != nil || g.stopping.Err() != nil || time.Now().After(end) {
			return false
		}
	}
	return true
}

// mark is called once for each answer, just before it is sent.
func (g *Gateway) mark(header http.Header, o outcome) {
	g.counts.requests.WithLabelValues(string(o)).Inc()
	header.Set(OutcomeHeader, string(o))
	if g.stopping.Err() != nil {
		header.Set("Connection", "close")
	}
}
