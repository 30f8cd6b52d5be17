package gateway

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"regkeep/agent/internal/crowd"
)

// This file admits one HTTP request. call.go gets it answered.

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
