package gateway

import (
	"errors"
	"log"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/internal/crowd"
	"regkeep/tokens/wait"
)

const (
	maxHeader      = 64 << 10
	maxConnections = 512
	// maxKeylessConnections is for those on which no key has been shown yet.
	maxKeylessConnections = 192
	// stallLimit is for a request's head, for its body, and for each write of the answer.
	stallLimit = 10 * time.Second
	// idleLimit is above the 90 s of Go's clients, so that they close first.
	idleLimit = 2 * time.Minute
	// In a drain, idle connections stay open for linger, so that a busy caller is
	// told to reconnect rather than cut off in the middle of sending.
	linger     = 250 * time.Millisecond
	drainLimit = 2 * time.Second
)

// These are for the gRPC listener.
const (
	maxStreamHeader         = 16 << 10
	maxStreamsPerConnection = 250
	// spareConnections lets a caller past the limit on streams be told so.
	spareConnections = 64
	// pingAfter is how long a proxy may be silent before it is asked whether it is there.
	pingAfter = time.Minute
)

// door is one of the gateway's listeners.
type door struct {
	conns *crowd.Connections
	// private is true if the listener is a socket file, which has an owner.
	private   bool
	listenErr atomic.Pointer[error] // nil unless open has failed to listen
}

// Serve answers Consul's HTTP API on the listener in the background. Stop closes the listener, ends all
// that is long on either listener, answers what has been accepted, and returns within drainLimit. Call each once.
func (g *Gateway) Serve(listener net.Listener) (stop func()) {
	server := &http.Server{Handler: http.HandlerFunc(g.handle), MaxHeaderBytes: maxHeader}
	drain := g.serve(&g.http, server, listener, g.endWithdrawnCalls)
	return func() {
		drain()
		g.backend.Load().CloseIdle()
	}
}

// ServeGRPC is Serve for Envoy. It needs UseMesh.
func (g *Gateway) ServeGRPC(listener net.Listener) (stop func()) {
	server := &http.Server{
		Handler: http.HandlerFunc(g.handleStream), MaxHeaderBytes: maxStreamHeader, Protocols: new(http.Protocols),
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreamsPerConnection, SendPingTimeout: pingAfter, PingTimeout: stallLimit,
			MaxReadFrameSize: 16 << 10, MaxReceiveBufferPerStream: 64 << 10, MaxReceiveBufferPerConnection: 256 << 10,
		},
	}
	server.Protocols.SetUnencryptedHTTP2(true)
	server.Protocols.SetHTTP1(true) // only to say what this is
	return g.serve(&g.grpc, server, listener, g.reviewStreams)
}

// UseMesh is to be called before ServeGRPC.
func (g *Gateway) UseMesh(m Mesh) { g.mesh = m }

func (g *Gateway) serve(d *door, server *http.Server, listener net.Listener, review func()) (stop func()) {
	d.private = listener.Addr().Network() == "unix" && strings.HasPrefix(listener.Addr().String(), "/")
	server.ErrorLog, server.ReadHeaderTimeout, server.IdleTimeout = g.debugLog(), stallLimit, idleLimit
	bounded := d.conns.Bound(server, listener)
	var serving, reviewing sync.WaitGroup
	serving.Go(func() {
		if err := server.Serve(bounded); !errors.Is(err, net.ErrClosed) {
			g.logger.Error("the gateway has stopped accepting; restart regkeep", "error", err)
		}
	})
	reviewing.Go(func() {
		for wait.UntilBeat(g.stopping, reviewEvery) {
			review()
		}
	})
	// Not server.Shutdown, which drops a connection whose request it has not yet read.
	return func() {
		_ = bounded.Close()
		serving.Wait()
		g.stop()
		reviewing.Wait()
		for began := time.Now(); time.Since(began) < drainLimit; time.Sleep(holdPoll) {
			if open, working := d.conns.Count(); open == 0 || working == 0 && time.Since(began) >= linger {
				break
			}
		}
		_ = server.Close()
	}
}

func (g *Gateway) debugLog() *log.Logger {
	return g.logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug})
}
