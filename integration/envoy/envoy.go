// Package envoy is an xDS client that behaves towards Consul as Envoy does. It has one token for
// life, acknowledges each answer, keeps its configuration when its stream ends, and comes back
// after a pause that is random, and that doubles until it has had an answer.
package envoy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"
)

// Envoy's defaults.
const firstPause, longestPause = 500 * time.Millisecond, 30 * time.Second

// Proxy is a running client.
type Proxy struct {
	Bootstrap
	transport *http.Transport
	versions  map[string]string

	mu        sync.Mutex
	resources map[string]map[string]resource // only the client's goroutine writes it
	updates   []Update
	streams   []time.Time
	lastEnd   error
}

// Update is one answer from Consul.
type Update struct {
	Time time.Time
	Text []byte
}

// Start runs a client until the test ends.
func Start(t testing.TB, b Bootstrap) *Proxy {
	p := &Proxy{Bootstrap: b, versions: map[string]string{}, resources: map[string]map[string]resource{}}
	p.transport = &http.Transport{Protocols: new(http.Protocols), DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, b.Network, b.Address)
	}}
	p.transport.Protocols.SetUnencryptedHTTP2(true)
	var running sync.WaitGroup
	t.Cleanup(func() { running.Wait(); p.transport.CloseIdleConnections() })
	running.Go(func() { p.run(t.Context()) })
	return p
}

func (p *Proxy) run(ctx context.Context) {
	for pause := firstPause; ctx.Err() == nil; pause = min(2*pause, longestPause) {
		answered, err := p.stream(ctx)
		p.mu.Lock()
		p.lastEnd = err
		p.mu.Unlock()
		if answered {
			pause = firstPause
		}
		select {
		case <-ctx.Done():
		case <-time.After(rand.N(pause)): //nolint:gosec // It is only jitter.
		}
	}
}

func (p *Proxy) call(ctx context.Context, method, token string, body io.Reader) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://local_agent"+method, body)
	if err != nil {
		return nil, err
	}
	req.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}, "X-Consul-Token": {token}}
	return p.transport.RoundTrip(req)
}

func (p *Proxy) stream(ctx context.Context) (answered bool, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, out := io.Pipe()
	context.AfterFunc(ctx, func() { _ = out.Close() })
	defer body.Close()
	var first bytes.Buffer
	s := &session{Proxy: p, out: &first, nonces: map[string]string{}}
	s.begin()
	s.out = out
	p.mu.Lock()
	p.streams = append(p.streams, time.Now())
	p.mu.Unlock()
	resp, err := p.call(ctx, p.method(), p.Token, struct {
		io.Reader
		io.Closer
	}{io.MultiReader(&first, body), body})
	if err != nil {
		return false, err
	}
	for ; ; answered = true {
		answer, err := readMessage(resp.Body)
		if err != nil {
			cancel()
			return answered, errors.Join(statusOf(resp), resp.Body.Close(), err)
		}
		s.accept(answer)
	}
}

// statusOf is for an answer that has been read to its end.
func statusOf(resp *http.Response) error {
	get := func(name string) string { return cmp.Or(resp.Trailer.Get(name), resp.Header.Get(name)) }
	if code := get("Grpc-Status"); code != "0" {
		return fmt.Errorf("gRPC status %s: %s", code, get("Grpc-Message"))
	}
	return nil
}

func (p *Proxy) apply(kind string, resources map[string]resource, answer message) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.resources[kind], p.updates = resources, append(p.updates, Update{time.Now(), answer})
}

// Updates returns every answer so far.
func (p *Proxy) Updates() []Update {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.updates)
}

// Streams returns when each stream was opened.
func (p *Proxy) Streams() []time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.streams)
}

// LastEnd says why the last stream ended. It is nil if none has.
func (p *Proxy) LastEnd() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.lastEnd
}

// Got returns when the proxy was first sent a text, such as an endpoint's address.
func (p *Proxy) Got(text string) (time.Time, error) {
	for _, update := range p.Updates() {
		if bytes.Contains(update.Text, []byte(text)) {
			return update.Time, nil
		}
	}
	return time.Time{}, errors.Join(fmt.Errorf("%s has not been sent %q", p.ID, text), p.LastEnd())
}

// checkToken finds the token that a listener of Consul before 1.9 has Envoy show in each check.
// It follows the tag of its field, and its length, which is the code of $.
var checkToken = regexp.MustCompile("[\x12\x1a]\\$([0-9a-f-]{36})")

// Admits returns nil if the proxy would admit a connection from a service. Consul before 1.9 has it ask
// for each one. Later, the listeners name the services that intentions allow.
func (p *Proxy) Admits(ctx context.Context, trustDomain, source string) error {
	p.mu.Lock()
	var text []byte
	for _, listener := range p.resources[listeners] {
		text = append(text, listener.body...)
	}
	p.mu.Unlock()
	if p.Delta && bytes.Contains(text, []byte("/svc/"+source+"$")) {
		return nil
	}
	token := checkToken.FindSubmatch(text)
	if p.Delta || token == nil {
		return fmt.Errorf("no listener of %s admits %s", p.ID, source)
	}
	return p.Check(ctx, string(token[1]), trustDomain, source, p.Cluster)
}

// Check asks Consul before 1.9 whether intentions allow a connection.
func (p *Proxy) Check(ctx context.Context, token, trustDomain, source, destination string) error {
	peer := func(name string) message {
		return message{}.withText(4, "spiffe://"+trustDomain+"/ns/default/dc/dc1/svc/"+name)
	}
	request := message{}.with(1, message{}.with(1, peer(source)).with(2, peer(destination)))
	resp, err := p.call(ctx, "/envoy.service.auth.v2.Authorization/Check", token, bytes.NewReader(request.framed()))
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	answer, err := readMessage(resp.Body)
	_, _ = io.Copy(io.Discard, resp.Body) // for the trailer
	if answer.at(1, 1) != nil {           // a code of zero is left out
		err = errors.New(string(answer.at(1, 2)))
	}
	return errors.Join(statusOf(resp), err)
}
