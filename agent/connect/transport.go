package connect

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"regkeep/agent/config"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

const (
	dialTimeout = 5 * time.Second
	// idleConnections is enough for a pass, and well below the 200 that a
	// Consul agent allows one client address.
	idleConnections = 32
	// maxConnections is the gateway's budget. Only the pool can also count the
	// connections that it dialled for a request that was then served by another.
	maxConnections = 160
	// streamBuffer is how much of a gRPC stream waits in memory for a proxy that is slow to read.
	streamBuffer = 128 << 10
)

// Endpoint is a server and the way to reach it.
type Endpoint struct {
	URL     *url.URL // http(s)://host[/prefix]; the host is a placeholder for a unix socket
	Address string   // as given but without a password
	// Transport follows no redirect and has no overall time-out.
	Transport interface {
		http.RoundTripper
		CloseIdleConnections()
	}
}

// transport reaches one server, and follows changes to its TLS files.
type transport struct {
	srv            config.Server
	addr           config.Address
	maxConnections int
	standIn        http.RoundTripper

	mu    sync.Mutex
	certs certificates
	inner *http.Transport // nil until the TLS files have loaded
}

// newTransport opens no connection.
func (n Network) newTransport(srv config.Server, connections int) (*transport, error) {
	addr, err := srv.Parse()
	if err != nil {
		return nil, config.BadSetup("-%s-addr: %w", srv.Name, err)
	}
	t := &transport{srv: srv, addr: addr, maxConnections: connections, standIn: n.StandIn}
	t.certs.files = srv.TLS
	_, _ = t.current() // each request reports files that do not load
	return t, nil
}

func (t *transport) build() *http.Transport {
	dialer := &net.Dialer{Timeout: dialTimeout, KeepAlive: 30 * time.Second}
	inner := &http.Transport{
		DialContext: dialer.DialContext, TLSClientConfig: t.certs.tlsConfig(), TLSHandshakeTimeout: 2 * dialTimeout,
		MaxIdleConnsPerHost: idleConnections, MaxConnsPerHost: t.maxConnections,
		IdleConnTimeout: 90 * time.Second, DisableCompression: true,
	}
	if socket := t.addr.Socket; socket != "" {
		inner.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return dialer.DialContext(ctx, "unix", socket)
		}
	} else if !t.addr.IsLocal() && !t.srv.GRPC {
		inner.Proxy = http.ProxyFromEnvironment
	}
	if t.srv.GRPC {
		t.speakOnlyHTTP2(inner)
	}
	return inner
}

// speakOnlyHTTP2 hides TLS from the transport, which would otherwise fall back to HTTP/1 unless the
// server names HTTP/2 in the handshake. Consul's gRPC port does not always do that.
func (t *transport) speakOnlyHTTP2(inner *http.Transport) {
	inner.Protocols, inner.HTTP2 = new(http.Protocols), &http.HTTP2Config{MaxReceiveBufferPerStream: streamBuffer}
	inner.Protocols.SetUnencryptedHTTP2(true)
	dialer := &tls.Dialer{NetDialer: &net.Dialer{Timeout: inner.TLSHandshakeTimeout}, Config: inner.TLSClientConfig.Clone()}
	dialer.Config.NextProtos = []string{"h2"}
	inner.DialTLSContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return struct{ net.Conn }{conn}, nil
	}
}

// current also says why the TLS files on disk are not in use, if they are not. It returns no
// transport until all of them have loaded once, since that would trust the system's roots.
func (t *transport) current() (inner *http.Transport, unloaded error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var changed bool
	if t.addr.URL.Scheme == "https" {
		if t.inner == nil {
			t.certs.nextRootCheck = time.Time{} // a skipped check would pass for a good one
		}
		// After an error the last good files stay in use.
		changed, unloaded = t.certs.refresh()
	}
	switch {
	case t.inner == nil && unloaded == nil:
		t.inner = t.build()
	case t.inner != nil && changed:
		t.inner.CloseIdleConnections() // busy ones close when their requests end
		t.inner = t.build()
	}
	return t.inner, unloaded
}

// RoundTrip refuses any other server, so that not even a client that follows
// redirects can carry a token or the certificate elsewhere.
func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != t.addr.URL.Scheme || !strings.EqualFold(req.URL.Host, t.addr.URL.Host) {
		return refuse(req, fmt.Errorf("%s://%s is not the configured address", req.URL.Scheme, req.URL.Host))
	}
	if !t.addr.Auth.IsZero() && req.Header.Get("Authorization") == "" {
		user, password, _ := strings.Cut(t.addr.Auth.Reveal(), ":")
		req = req.Clone(req.Context())
		req.SetBasicAuth(user, password)
	}
	if t.standIn != nil {
		return t.standIn.RoundTrip(req)
	}
	inner, unloaded := t.current()
	if inner == nil {
		return refuse(req, secret.Explained(fmt.Errorf("TLS for %s: %w", t.srv.Title, unloaded)))
	}
	resp, err := inner.RoundTrip(req)
	if err != nil {
		return nil, explainHandshake(t.srv, err, unloaded)
	}
	return checkScheme(t.srv, resp)
}

func (t *transport) CloseIdleConnections() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.inner != nil {
		t.inner.CloseIdleConnections()
	}
}

// refuse closes the body, as a RoundTripper must even when it fails.
func refuse(req *http.Request, err error) (*http.Response, error) {
	if req.Body != nil {
		_ = req.Body.Close()
	}
	return nil, err
}

func httpClient(transport http.RoundTripper) *http.Client {
	return &http.Client{
		Transport:     transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// caPathEvery spares a directory of hundreds of certificates from being examined for every request.
const caPathEvery = 2 * time.Second

// certificates is the last good content of a server's TLS files.
type certificates struct {
	files config.TLS
	roots textfile.Reloader[*x509.CertPool]
	pair  textfile.Reloader[*tls.Certificate]

	nextRootCheck time.Time
}

// refresh reloads what has changed on disk. What does not load, such as a new
// certificate whose key is still the old one, is tried again at the next call.
func (c *certificates) refresh() (changed bool, err error) {
	changed, err = c.pair.Refresh([]string{c.files.CertFile, c.files.KeyFile}, c.files.LoadPair)
	if c.files.CAFile == "" && time.Now().Before(c.nextRootCheck) {
		return changed, err
	}
	c.nextRootCheck = time.Now().Add(caPathEvery)
	newRoots, rootsErr := c.roots.Refresh(c.files.RootFiles(), c.files.LoadRoots)
	return changed || newRoots, cmp.Or(err, rootsErr)
}

func (c *certificates) tlsConfig() *tls.Config {
	result := &tls.Config{
		MinVersion: tls.VersionTLS12, RootCAs: c.roots.Value(), ServerName: c.files.ServerName,
		InsecureSkipVerify: c.files.SkipVerify, //nolint:gosec // The operator asked for it.
	}
	if pair := c.pair.Value(); pair != nil {
		// Presented whichever CAs the server lists, so that its error names the cause.
		result.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil }
	}
	return result
}
