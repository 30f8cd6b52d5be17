package agent

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/internal/control"
	"regkeep/agent/internal/crowd"
	"regkeep/agent/internal/health"
)

const (
	maxHTTPConnections = 64
	maxHeader          = 32 << 10
	// stallLimit is for sending a request, and for each write of the answer.
	stallLimit = 10 * time.Second
)

// serve opens the daemon's listeners, and returns how to close them.
func (d *daemon) serve(settings *config.Settings) (stop func(), err error) {
	var servers []*http.Server
	var running sync.WaitGroup
	newServer := func(handler http.Handler) *http.Server {
		return &http.Server{
			Handler: handler, MaxHeaderBytes: maxHeader, ReadHeaderTimeout: stallLimit, IdleTimeout: 2 * time.Minute,
			ErrorLog: d.logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
		}
	}
	start := func(server *http.Server, listener net.Listener) {
		servers = append(servers, server)
		running.Go(func() { _ = server.Serve(listener) }) // it ends only by Close
	}
	stopGateway, err := d.serveGateway(settings)
	if err != nil {
		return nil, err
	}
	stop = func() {
		stopGateway()
		for _, server := range servers {
			_ = server.Close()
		}
		running.Wait()
		control.Remove(settings.StateDir)
	}

	socket, err := control.Listen(settings.StateDir)
	if err != nil {
		stopGateway()
		return nil, badSetup("-state-dir: %w; give a directory that can hold a socket", err)
	}
	start(newServer(d.controlHandler()), socket)
	if settings.HTTP != "" {
		listener, err := net.Listen("tcp", settings.HTTP)
		if err != nil {
			stop()
			return nil, badSetup("-http: %w; choose a free address", err)
		}
		// With one request to a connection, an answer fits the socket's buffer, and so a
		// caller that does not read holds up no other scrape.
		server := newServer(keepConnection(d.httpHandler()))
		server.ReadTimeout = stallLimit
		server.SetKeepAlivesEnabled(false)
		conns := crowd.New(crowd.Limits{Open: maxHTTPConnections, Untrusted: maxHTTPConnections, Stall: stallLimit})
		start(server, conns.Bound(server, listener))
	}
	return stop, nil
}

// httpHandler is read-only, and shows nothing of any one service.
func (d *daemon) httpHandler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", d.metrics.Handler())
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if !d.alive() {
			http.Error(w, "the loop is stuck", http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if status := d.status(); !status.Ready {
			http.Error(w, strings.Join(append([]string{"not ready"}, health.Codes(status.Problems)...), " "), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ready")
	})
	return mux
}

// keepConnection keeps a request's connection from being closed to admit another.
func keepConnection(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		release := crowd.Of(r).Keep()
		defer release()
		next.ServeHTTP(w, r)
	})
}
