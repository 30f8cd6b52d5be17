package gateway

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"io"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"google.golang.org/protobuf/encoding/protowire"

	"regkeep/agent/connect"
	"regkeep/agent/internal/xds"
	"regkeep/tokens/secret"
)

const (
	discover = "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources"
	check    = "/envoy.service.auth.v2.Authorization/Check"
)

func framed(message []byte) []byte {
	return append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
}

func firstRequest(proxyID string) []byte {
	first := protowire.AppendTag(nil, 1, protowire.BytesType)
	node := protowire.AppendString(bytes.Clone(first), proxyID)
	return framed(protowire.AppendBytes(first, node))
}

// meshRig is a rig with the gRPC listener, and is its Mesh. Its agent answers each request with the
// call's token. To the proxy "flooded" it sends without end. Make it in a synctest bubble.
type meshRig struct {
	*rig
	backend    Backend
	envoy      *http.Transport
	stop       func()
	registered atomic.Pointer[secret.Token] // of every proxy
	extended   atomic.Bool                  // the token "expired", for the proxy "own"
	calls      chan string                  // the token of each call that reached the agent
}

func newMeshRig(t *testing.T) *meshRig {
	t.Helper()
	m := &meshRig{rig: newRig(t, nil), calls: make(chan string, 2*maxStreams)}
	m.registered.Store(&secret.Token{})
	front, agent, onlyHTTP2 := newPipes(), newPipes(), new(http.Protocols)
	onlyHTTP2.SetUnencryptedHTTP2(true)
	server := &http.Server{Protocols: onlyHTTP2, Handler: http.HandlerFunc(m.answer)}
	go func() { _ = server.Serve(agent) }()
	endpoint := connect.Endpoint{
		URL: &url.URL{Scheme: "http", Host: "agent"}, Transport: &http.Transport{Protocols: onlyHTTP2, DialContext: agent.dial},
	}
	m.backend, m.envoy = Backend{Own: endpoint, Anonymous: endpoint}, &http.Transport{Protocols: onlyHTTP2, DialContext: front.dial}
	m.UseMesh(m)
	m.stop = sync.OnceFunc(m.ServeGRPC(front))
	t.Cleanup(func() { m.stop(); _ = server.Close() })
	return m
}

func (m *meshRig) answer(w http.ResponseWriter, r *http.Request) {
	token := r.Header.Get(tokenHeader)
	m.calls <- token
	for {
		request, err := readFrame(r.Body)
		for flood := bytes.HasSuffix(request, []byte("flooded")); flood && err == nil; {
			_, err = w.Write(framed(make([]byte, 1<<20)))
		}
		if err != nil {
			return
		}
		_, _ = w.Write(framed([]byte("<" + token + ">")))
		_ = http.NewResponseController(w).Flush()
	}
}

func readFrame(r io.Reader) (xds.Frame, error) {
	head, err := xds.ReadHead(r)
	if err != nil {
		return nil, err
	}
	return head.ReadFrame(r)
}

func (m *meshRig) Backend() *Backend                       { return &m.backend }
func (m *meshRig) Namespace() string                       { return "" }
func (m *meshRig) RegisteredWith(string) secret.Token      { return *m.registered.Load() }
func (m *meshRig) ExtendCheck(secret.Token, string) Tokens { return nil }

func (m *meshRig) ExtendProxy(_ context.Context, token secret.Token, proxyID string, _ bool) Tokens {
	if m.extended.Load() && token.Reveal() == "expired" && proxyID == "own" {
		return fixedToken("a-lease")
	}
	return nil
}

// reached returns the token of the call that has reached the agent, or "nothing".
func (m *meshRig) reached() string {
	synctest.Wait()
	select {
	case token := <-m.calls:
		return token
	default:
		return "nothing"
	}
}

// proxyStream is a call as its caller sees it.
type proxyStream struct {
	resp    *http.Response
	answers chan string
	status  atomic.Pointer[string] // with its message, once the call has ended
}

func (s *proxyStream) ended() bool { return s.status.Load() != nil }

// dial sends one request, and keeps its side of the call open. It reads no answer.
func (m *meshRig) dial(method, token string, request []byte) *proxyStream {
	m.t.Helper()
	rest, out := io.Pipe()
	m.t.Cleanup(func() { _ = out.Close() })
	req, _ := http.NewRequestWithContext(m.t.Context(), http.MethodPost, "http://gateway"+method, struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(request), rest), rest})
	req.Header = http.Header{"Content-Type": {"application/grpc"}, tokenHeader: {token}}
	resp, err := m.envoy.RoundTrip(req) //nolint:bodyclose // The test's context ends it.
	if err != nil {
		m.t.Fatal(err)
	}
	return &proxyStream{resp: resp, answers: make(chan string, 1)}
}

func (s *proxyStream) read() {
	for {
		frame, err := readFrame(s.resp.Body)
		if err != nil {
			get := func(name string) string { return cmp.Or(s.resp.Trailer.Get(name), s.resp.Header.Get(name)) }
			s.status.Store(new(get(grpcStatus) + " " + get("Grpc-Message")))
			return
		}
		select {
		case s.answers <- string(frame[5:]):
		default:
		}
	}
}

func (m *meshRig) call(method, token string, request []byte) *proxyStream {
	m.t.Helper()
	s := m.dial(method, token, request)
	go s.read()
	synctest.Wait()
	return s
}

func (m *meshRig) connect(token, proxyID string) *proxyStream {
	m.t.Helper()
	return m.call(discover, token, firstRequest(proxyID))
}
