package gateway

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/connect"
	"regkeep/tokens/secret"
)

const (
	testKey   = "key-0123456789abcdef"
	testToken = "token-0123456789"
)

// pipes is a listener in memory, so that whole exchanges run on synctest's clock.
type pipes struct {
	queue  chan net.Conn
	closed chan struct{}
	close  func()
	open   *atomic.Int32 // dialed and not yet closed by the dialer
}

func newPipes() *pipes {
	p := &pipes{queue: make(chan net.Conn, 2*maxConnections), closed: make(chan struct{}), open: new(atomic.Int32)}
	p.close = sync.OnceFunc(func() { close(p.closed) })
	return p
}

func (p *pipes) Addr() net.Addr { return &net.TCPAddr{} }
func (p *pipes) Close() error   { p.close(); return nil }

func (p *pipes) Accept() (net.Conn, error) {
	select {
	case conn := <-p.queue:
		return conn, nil
	case <-p.closed:
		return nil, net.ErrClosed
	}
}

func (p *pipes) dial(context.Context, string, string) (net.Conn, error) {
	near, far := net.Pipe()
	p.open.Add(1)
	p.queue <- far
	return &countedConn{near, sync.OnceFunc(func() { p.open.Add(-1) })}, nil
}

type countedConn struct {
	net.Conn
	closed func()
}

func (c *countedConn) Close() error { c.closed(); return c.Conn.Close() }

// seen is a request as Consul got it.
type seen struct {
	*http.Request
	body string
}

// rig is a gateway between a caller and a stand-in for Consul. Make it in a synctest bubble.
type rig struct {
	*Gateway
	t            *testing.T
	front, agent *pipes
	caller       *http.Transport
	drain        func()
	team         Named // has testKey in its file
	token        atomic.Pointer[secret.Token]
	suspected    atomic.Int32

	mu  sync.Mutex
	got []seen
}

// newRig's Consul sees the host "own" when regkeep's credentials were used.
func newRig(t *testing.T, consul http.HandlerFunc) *rig {
	t.Helper()
	r := &rig{t: t, front: newPipes(), agent: newPipes()}
	r.setToken(testToken)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		r.mu.Lock()
		r.got = append(r.got, seen{req.Clone(context.Background()), string(body)})
		r.mu.Unlock()
		if consul != nil {
			consul(w, req)
		}
	})}
	go func() { _ = server.Serve(r.agent) }()
	endpoint := func(host string) connect.Endpoint {
		return connect.Endpoint{URL: &url.URL{Scheme: "http", Host: host}, Transport: &http.Transport{
			DialContext: r.agent.dial, MaxIdleConnsPerHost: maxIdle / 2, DisableCompression: true,
		}}
	}
	backend := Backend{Own: endpoint("own"), Anonymous: endpoint("anonymous")}
	r.Gateway = New(backend, hclog.NewNullLogger())
	r.team = Named{"team", writeKeys(t, filepath.Join(t.TempDir(), "key"), testKey), r}
	r.UseNamed([]Named{r.team})
	r.started = r.started.Add(-time.Hour) // so that a blocking query waits in one step
	r.caller, r.drain = &http.Transport{DialContext: r.front.dial}, sync.OnceFunc(r.Serve(r.front))
	t.Cleanup(func() { r.drain(); _ = server.Close(); r.caller.CloseIdleConnections() })
	return r
}

// restart has the gateway forget every key that it has read.
func (r *rig) restart() {
	r.named.Store(&[]lender{})
	r.UseNamed([]Named{r.team})
}

func writeKeys(t *testing.T, path, content string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func (r *rig) setToken(token string) { r.token.Store(new(secret.New(token))) }
func (r *rig) Suspect()              { r.suspected.Add(1) }

func (r *rig) TimeLeft(secret.Token) time.Duration { return time.Minute }

func (r *rig) Current() (secret.Token, bool) {
	token := *r.token.Load()
	return token, !token.IsZero()
}

// take returns what Consul has got since the last call.
func (r *rig) take() (got []seen) {
	r.mu.Lock()
	defer r.mu.Unlock()
	got, r.got = r.got, nil
	return got
}

// reply has status 0 if there was no answer.
type reply struct {
	status int
	header http.Header
	body   string
}

func withKey() http.Header { return http.Header{tokenHeader: {testKey}} }

func (r *rig) ask(ctx context.Context, method, path string, header http.Header, body string) reply {
	req, err := http.NewRequestWithContext(ctx, method, "http://gateway"+path, strings.NewReader(body))
	if err != nil {
		return reply{body: err.Error()}
	}
	if header != nil {
		req.Header = header
	}
	resp, err := r.caller.RoundTrip(req)
	if err != nil {
		return reply{body: err.Error()}
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body)
	return reply{resp.StatusCode, resp.Header, string(text)}
}

func (r *rig) get(path string) reply {
	return r.ask(r.t.Context(), http.MethodGet, path, withKey(), "")
}

func inBackground(ask func() reply) <-chan reply {
	answer := make(chan reply, 1)
	go func() { answer <- ask() }()
	return answer
}
