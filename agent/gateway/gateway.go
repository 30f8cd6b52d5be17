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
	"errors"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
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

// refusal is an answer that the gateway gives itself. Its text never quotes the request.
type refusal struct {
	status  int
	outcome outcome
	text    string
}

func (r refusal) Error() string { return r.text }

func refuse(status int, text string) error { return refusal{status, refused, text} }

// limitReached refuses a caller for whom one of the gateway's limits has no room.
func limitReached(what string) error {
	return refusal{http.StatusTooManyRequests, busy, "the limit of " + what + " is reached; try again"}
}

var (
	errKeyElsewhere = refuse(http.StatusBadRequest,
		"the key is also in the path, a header or the body, where Consul would see it; send it only as the token")
	errPrivateAgent = refuse(http.StatusForbidden,
		"Consul is behind a unix socket, which a port must not open to everyone; only requests that are lent the token pass")
	errNoToken    = refusal{http.StatusServiceUnavailable, unavailable, "there is no valid Consul token; see regkeep status"}
	errCallerGone = refusal{http.StatusServiceUnavailable, abandoned, "the caller has gone"}
)

// asRefusal takes any other error for the agent's.
func asRefusal(err error) refusal {
	if answer, ours := errors.AsType[refusal](err); ours {
		return answer
	}
	return refusal{http.StatusBadGateway, failed, "the Consul agent gave no answer; see regkeep status"}
}

func (g *Gateway) handle(w http.ResponseWriter, r *http.Request) {
	c, err := g.identify(r)
	if err != nil {
		g.failUnread(w, r, err)
		return
	}
	body, release, err := readBody(w, r, g.budget.forBody(c.holder))
	if err != nil {
		g.failUnread(w, r, err)
		return
	}
	defer release()
	c.body = body
	if err := c.admit(); err != nil {
		g.fail(w, r, err)
		return
	}
	var transport http.RoundTripper = c
	out, lastsLong := c.request, blocks(c.query) || c.streams()
	if c.holder && lastsLong && r.Method == http.MethodGet {
		ctx, end := context.WithCancelCause(r.Context())
		defer end(nil)
		defer g.long.add(c, end)()
		transport, out = whileKeyHolds{c}, out.WithContext(ctx)
	}
	proxy := httputil.ReverseProxy{
		Transport: transport, BufferPool: &g.buffers, ErrorLog: g.debugLog(),
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { g.fail(w, r, err) },
		// With a Rewrite, the proxy drops Forwarded and X-Forwarded-*, and adds none.
		Rewrite: func(p *httputil.ProxyRequest) {
			for _, name := range []string{"X-Real-Ip", "Connection", "Upgrade", "Expect"} {
				p.Out.Header.Del(name)
			}
		},
		ModifyResponse: func(resp *http.Response) error {
			g.mark(resp.Header, c.outcome())
			return nil
		},
	}
	proxy.ServeHTTP(w, out)
}

// identify takes the key out of a request. It reads no body, since the limits on
// that depend on who is calling.
func (g *Gateway) identify(r *http.Request) (*call, error) {
	if peer, err := netip.ParseAddrPort(r.RemoteAddr); err == nil && !peer.Addr().IsLoopback() {
		// Consul would take it for a local caller.
		return nil, refuse(http.StatusForbidden, "only callers on loopback are served")
	}
	if strings.Count(r.URL.RawQuery, "&") >= maxParameters {
		return nil, refuse(http.StatusBadRequest, fmt.Sprintf("the query has over %d parameters; send it to Consul directly", maxParameters))
	}
	// Consul's versions disagree on what a malformed query means, and so on which token it holds.
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil || !strings.HasPrefix(r.URL.Path, "/") {
		return nil, refuse(http.StatusBadRequest, "the path or the query is malformed; escape it")
	}
	c := &call{gateway: g, request: r.Clone(r.Context()), query: query, began: time.Now()}

	var keys keyFiles
	tokens := presented(query, r.Header)
	if len(tokens) > 0 && !g.waitUntil(r.Context(), func() bool { keys = g.readKeys(); return keys.ready() }) {
		return nil, refusal{http.StatusServiceUnavailable, unavailable, "there is no key yet; see regkeep status"}
	}
	c.holder, c.keys = takeKeys(keys.known(), query, c.request.Header)
	if len(c.keys) > 0 {
		c.request.URL.RawQuery = query.Encode()
	}
	if c.holder {
		c.key = tokens[0]
		if err := c.chooseToken(keys); err != nil {
			return nil, err
		}
		crowd.Of(r).Trust()
	}
	return c, nil
}

// admit decides which way a request goes, once its body has been read.
func (c *call) admit() error {
	if slices.ContainsFunc(c.keys, c.mentions) {
		return errKeyElsewhere
	}
	r, backend := c.request, c.gateway.backend.Load()
	c.lend = c.holder && !isACL(r.URL)
	if c.lend {
		return mayLend(r.Method, r.URL, c.body)
	}
	c.lend = c.extend()
	if !c.lend && strings.HasPrefix(backend.Anonymous.Address, "unix://") && !c.gateway.http.private {
		return errPrivateAgent
	}
	return nil
}

func (c *call) outcome() outcome {
	switch {
	case !c.lend:
		return passed
	case c.holder:
		return lent
	}
	return extended
}

// failUnread refuses a request whose body may not have been read. Before it would
// answer on a connection that stays open, the server would wait for the rest.
func (g *Gateway) failUnread(w http.ResponseWriter, r *http.Request, err error) {
	if r.ContentLength != 0 {
		w.Header().Set("Connection", "close")
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(linger))
	}
	g.fail(w, r, err)
}

// waitUntil waits up to holdFor until ready is true, and reports whether it became so.
func (g *Gateway) waitUntil(ctx context.Context, ready func() bool) bool {
	for end := time.Now().Add(holdFor); !ready(); time.Sleep(holdPoll) {
		if ctx.Err() != nil || g.stopping.Err() != nil || time.Now().After(end) {
			return false
		}
	}
	return true
}

func (g *Gateway) fail(w http.ResponseWriter, r *http.Request, err error) {
	answer := asRefusal(err)
	if r.Context().Err() != nil {
		answer = errCallerGone
	}
	// Not the path, which may hold somebody's token.
	g.logger.Debug("the gateway answered a request itself", "status", answer.status, "reason", err)
	g.mark(w.Header(), answer.outcome)
	if errors.Is(err, errWithdrawn) {
		w.Header().Set("Connection", "close") // it may count as a key holder's
	}
	http.Error(w, "regkeep gateway: "+answer.text, answer.status)
}

// mark is called once for each answer, just before it is sent.
func (g *Gateway) mark(header http.Header, o outcome) {
	g.counts.requests.WithLabelValues(string(o)).Inc()
	header.Set(OutcomeHeader, string(o))
	if g.stopping.Err() != nil {
		header.Set("Connection", "close")
	}
}

// bufferPool saves the proxy a large allocation for each request.
type bufferPool struct{ pool sync.Pool }

type buffer = [32 << 10]byte

func (p *bufferPool) Get() []byte {
	if b, ok := p.pool.Get().(*buffer); ok {
		return b[:]
	}
	return new(buffer)[:]
}

func (p *bufferPool) Put(b []byte) { p.pool.Put((*buffer)(b)) }
