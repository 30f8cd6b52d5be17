package gateway

import (
	"context"
	"errors"
	"log"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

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

const listenAgainEvery = time.Second

// Open serves on the socket that systemd passed, or else on the address. An address that cannot be
// bound is tried again until it can, and ListenError reports it meanwhile. Stop is as for Serve.
func (g *Gateway) Open(setting string, passed []*os.File) (stop func()) {
	drain := func() {}
	listen := func() bool {
		listener, err := Listen(setting, passed)
		if err != nil {
			g.listenErr.Store(&err)
			return false
		}
		drain = g.Serve(listener)
		g.listenErr.Store(nil)
		g.logger.Info("the gateway is listening", "address", listener.Addr().String(), "from_systemd", len(passed) > 0)
		return true
	}
	ctx, cancel := context.WithCancel(context.Background())
	var trying sync.WaitGroup
	if !listen() && len(passed) == 0 { // systemd passes its sockets only at a start
		trying.Go(func() {
			for wait.Sleep(ctx, listenAgainEvery) {
				if listen() {
					return
				}
			}
		})
	}
	return func() {
		cancel()
		trying.Wait()
		drain()
	}
}

// ListenError says why the gateway is not listening, if Open has not succeeded.
func (g *Gateway) ListenError() error {
	if err := g.listenErr.Load(); err != nil {
		return *err
	}
	return nil
}

// TurnAway answers 503 on sockets that systemd passed although there is no gateway. systemd keeps
// them open, so their callers would otherwise wait for ever. It closes the passed files.
func TurnAway(passed []*os.File) (stop func()) {
	server := &http.Server{
		MaxHeaderBytes: maxHeader, ReadTimeout: stallLimit, WriteTimeout: stallLimit,
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set(OutcomeHeader, string(unavailable))
			http.Error(w, "regkeep gateway: there is no gateway in regkeep's settings", http.StatusServiceUnavailable)
		}),
	}
	server.SetKeepAlivesEnabled(false)
	var serving sync.WaitGroup
	for _, file := range passed {
		if listener, err := net.FileListener(file); err == nil {
			serving.Go(func() { _ = server.Serve(listener) }) // it ends only by Close
		}
		_ = file.Close()
	}
	return func() {
		_ = server.Close()
		serving.Wait()
	}
}
