package gateway

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"regkeep/agent/internal/crowd"
	"regkeep/tokens/secret"
)

const (
	maxAttempts  = 3
	maxErrorBody = 64 << 10
)

// errDrained ends a blocking query because the gateway is stopping.
var errDrained = errors.New("the gateway is stopping")

// call is one admitted request, and the http.RoundTripper that gets it answered.
type call struct {
	gateway *Gateway
	request *http.Request // without the key
	query   url.Values
	body    []byte
	keys    []string // those that were taken out of the request
	holder  bool     // the token that counts was a key
	tokens  Tokens   // what is lent
	lend    bool
	began   time.Time

	// Of a holder:
	key, role string    // the key that counts, and the name that it stands for
	keyRead   time.Time // when the key was last looked for in its file
}

// RoundTrip sends a request that is lent the token again if Consul did not know
// that token. Consul has then done nothing, so this is safe for writes too.
func (c *call) RoundTrip(req *http.Request) (*http.Response, error) {
	if !c.lend {
		return c.ask(req, secret.Token{})
	}
	g := c.gateway
	var token secret.Token
	if !g.waitUntil(req.Context(), func() (ok bool) { token, ok = c.tokens.Current(); return ok }) {
		return nil, errNoToken
	}
	req.Header.Del("Accept-Encoding") // errors have to be readable here
	for attempts := 0; ; {
		sent := time.Now()
		resp, err := c.ask(req, token)
		if err != nil {
			return nil, err
		}
		unknown, err := scrub(resp, token)
		if err != nil {
			return nil, err
		}
		// A blocking query may outlive any number of tokens.
		if !blocks(c.query) || time.Since(sent) < time.Second || c.waitLeft() <= 0 {
			attempts++
		}
		if !unknown || attempts == maxAttempts || !c.awaitNext(req.Context(), &token) {
			return resp, nil
		}
		g.counts.retries.Inc()
		if blocks(c.query) {
			setWait(req.URL, c.waitLeft())
		}
	}
}

// awaitNext replaces a token that Consul did not know, if another comes soon.
func (c *call) awaitNext(ctx context.Context, token *secret.Token) bool {
	tokens, used := c.tokens, *token
	if current, _ := tokens.Current(); current == used {
		tokens.Suspect()
	}
	return c.gateway.waitUntil(ctx, func() (ok bool) { *token, ok = tokens.Current(); return ok && *token != used })
}

// scrub takes the token out of the headers and out of any answer but a success,
// in case those echo the request. It reports whether Consul did not know the token.
func scrub(resp *http.Response, token secret.Token) (unknown bool, err error) {
	for _, values := range resp.Header {
		for i := range values {
			values[i] = token.Scrub(values[i])
		}
	}
	if resp.StatusCode/100 == 2 {
		return false, nil
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxErrorBody+1))
	if err != nil {
		return false, fmt.Errorf("read Consul's answer: %w", err)
	}
	text := token.Scrub(string(body))
	if len(body) > maxErrorBody { // the cut may have gone through the token
		text = text[:max(0, len(text)-len(token.Reveal()))]
	}
	resp.Body, resp.ContentLength = io.NopCloser(strings.NewReader(text)), int64(len(text))
	resp.Header.Set("Content-Length", strconv.Itoa(len(text)))
	return resp.StatusCode == http.StatusForbidden && strings.Contains(text, "ACL not found"), nil
}

func (c *call) streams() bool {
	p := c.request.URL.Path
	return p == "/v1/agent/monitor" || p == "/v1/agent/metrics/stream" || under(p, "/debug")
}

// ask gets one answer from Consul under one token.
func (c *call) ask(req *http.Request, token secret.Token) (*http.Response, error) {
	g := c.gateway
	short, blocking := g.budget.forRequest(c.holder, false), g.budget.forRequest(c.holder, true)
	if c.lend && under(req.URL.Path, "/v1/agent") && !under(req.URL.Path, "/v1/agent/connect") {
		short = []*limit{g.budget.all}
	}
	switch {
	case c.streams():
		return c.send(req.Context(), req, token, blocking)
	case !blocks(c.query):
		return c.sendAndStay(req, token, short)
	case req.Method != http.MethodGet: // not safe to ask twice
		return c.sendAndStay(req, token, blocking)
	}
	if g.stopping.Err() == nil {
		// Consul goes on counting the connection of a blocking query until that ends,
		// even if it was closed. So the query keeps its slot when its caller leaves.
		ctx, cancel := context.WithCancelCause(context.WithoutCancel(req.Context()))
		keep := context.AfterFunc(g.stopping, func() { cancel(errDrained) })
		resp, err := c.send(ctx, req, token, blocking)
		if keep() {
			return resp, err
		}
		if err == nil {
			_ = resp.Body.Close()
		}
	}
	// A blocking query may always return early, so in a drain the caller gets the present state.
	setWait(req.URL, 0)
	return c.send(req.Context(), req, token, []*limit{g.budget.drainRepeats, g.budget.all})
}

// sendAndStay waits for Consul's answer even if the caller leaves, since Consul goes on
// counting the connection.
func (c *call) sendAndStay(req *http.Request, token secret.Token, limits []*limit) (*http.Response, error) {
	ctx, finish := c.gateway.abandoned.Keep(req.Context())
	resp, err := c.send(ctx, req, token, limits)
	if err != nil {
		finish(false)
		return nil, err
	}
	resp.Body = releasingBody{resp.Body, sync.OnceFunc(func() { finish(true) })}
	return resp, nil
}

// send holds a slot in the budget until the answer's body is closed.
func (c *call) send(ctx context.Context, req *http.Request, token secret.Token, limits []*limit) (*http.Response, error) {
	g := c.gateway
	release, err := c.acquireSlot(ctx, limits)
	if err != nil {
		return nil, err
	}
	if err := c.confirmKey(); err != nil {
		release()
		return nil, err
	}
	backend := g.backend.Load()
	endpoint, other := backend.Anonymous, backend.Own
	if c.lend {
		endpoint, other = other, endpoint
	}
	out := req.Clone(ctx)
	out.Host, out.Trailer, out.TransferEncoding, out.Close = "", nil, nil, false
	out.URL = &url.URL{
		Scheme: endpoint.URL.Scheme, Host: endpoint.URL.Host, RawQuery: req.URL.RawQuery,
		Path: endpoint.URL.Path + req.URL.Path, RawPath: endpoint.URL.EscapedPath() + req.URL.EscapedPath(),
	}
	out.Body, out.ContentLength = nil, int64(len(c.body))
	if len(c.body) > 0 {
		out.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(c.body)), nil }
		out.Body, _ = out.GetBody()
	}
	if !token.IsZero() {
		out.Header.Set(tokenHeader, token.Reveal())
	}
	// A pool dials only when it has no idle connection, so only the other's can exceed the budget.
	if g.budget.nearlyFull() {
		other.Transport.CloseIdleConnections()
	}
	resp, err := c.roundTrip(endpoint.Transport, out)
	if err != nil {
		release()
		return nil, errors.New(token.Scrub(err.Error())) // it may quote a malformed answer
	}
	resp.Body = releasingBody{resp.Body, release}
	return resp, nil
}

// acquireSlot waits for a slot until ctx ends or the caller leaves. While a request
// has one, its connection is not closed to admit another. Release is idempotent.
func (c *call) acquireSlot(ctx context.Context, limits []*limit) (release func(), err error) {
	waiting, cancel := context.WithCancel(c.request.Context())
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	releaseSlot, err := acquire(waiting, 1, limits...)
	if err != nil {
		return nil, err
	}
	unkeep := crowd.Of(c.request).Keep()
	return sync.OnceFunc(func() { unkeep(); releaseSlot() }), nil
}

type releasingBody struct {
	io.ReadCloser
	release func()
}

func (b releasingBody) Close() error {
	defer b.release()
	return b.ReadCloser.Close()
}
