package gateway

import (
	"errors"
	"log"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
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

// Serve answers on the listener in the background. Stop closes the listener,
// answers what has been accepted, and returns within drainLimit. Call each once.
func (g *Gateway) Serve(listener net.Listener) (stop func()) {
	g.private = listener.Addr().Network() == "unix" && strings.HasPrefix(listener.Addr().String(), "/")
	server := &http.Server{
		Handler: http.HandlerFunc(g.handle), ErrorLog: g.debugLog(),
		MaxHeaderBytes: maxHeader, ReadHeaderTimeout: stallLimit, IdleTimeout: idleLimit,
	}
	bounded := g.conns.Bound(server, listener)
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Serve(bounded); !errors.Is(err, net.ErrClosed) {
			g.logger.Error("the gateway has stopped accepting; restart regkeep", "error", err)
		}
	})
	var reviewing sync.WaitGroup
	reviewing.Go(g.endWithdrawnCalls)
	// Not server.Shutdown, which drops a connection whose request it has not yet read.
	return func() {
		_ = bounded.Close()
		serving.Wait()
		g.stop()
		reviewing.Wait()
		for began := time.Now(); time.Since(began) < drainLimit; time.Sleep(holdPoll) {
			if open, working := g.conns.Count(); open == 0 || working == 0 && time.Since(began) >= linger {
				break
			}
		}
		_ = server.Close()
		g.backend.Load().closeIdle()
	}
}

func (g *Gateway) debugLog() *log.Logger {
	return g.logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug})
}
