package agent

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/agent/internal/crowd"
	"regkeep/agent/internal/health"
	"regkeep/tokens/problem"
	"regkeep/tokens/wait"
)

const (
	maxHTTPConnections = 64
	maxHeader          = 32 << 10
	// stallLimit is for sending a request, and for each write of the answer.
	stallLimit = 10 * time.Second
)

// serve opens the listeners, and keeps the state directory with its socket whole. It returns how to end both.
// With leases to renew, the daemon goes on without a listener that it cannot open, and tries again.
func (d *daemon) serve(settings *config.Settings) (stop func(), err error) {
	stopGateway := d.serveGateway(settings)
	d.state.socket = control.NewSocket(settings.StateDir, d.newServer(control.Handler(d)))
	jobs := []func(context.Context){d.keepState}
	if err := d.state.socket.Mend(); err != nil && !d.holdsTokens() {
		stopGateway()
		return nil, config.BadSetup("-state-dir: %w; give a directory that can hold a socket", err)
	}
	if settings.HTTP != "" {
		listener, err := d.listenHTTP(settings.HTTP)
		if err != nil && !d.holdsTokens() {
			stopGateway()
			d.state.socket.Close()
			return nil, config.BadSetup("%w", err)
		}
		jobs = append(jobs, func(ctx context.Context) { d.serveHTTP(ctx, settings.HTTP, listener) })
	}
	stopJobs := inBackground(context.Background(), jobs...)
	return func() {
		stopGateway()
		stopJobs()
		d.state.socket.Close()
	}, nil
}

func (d *daemon) newServer(handler http.Handler) *http.Server {
	return &http.Server{
		Handler: handler, MaxHeaderBytes: maxHeader, ReadHeaderTimeout: stallLimit, IdleTimeout: 2 * time.Minute,
		ErrorLog: d.logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
	}
}

// listenHTTP also has status show its error.
func (d *daemon) listenHTTP(address string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		err = fmt.Errorf("-http: %w; choose a free address", err)
		d.httpClosed.Store(&problem.Problem{Code: problem.Config, Message: err.Error()})
		return nil, err
	}
	d.httpClosed.Store(nil)
	return listener, nil
}

// serveHTTP waits for the address if listener is nil: it may be taken, or not be up yet after a boot.
func (d *daemon) serveHTTP(ctx context.Context, address string, listener net.Listener) {
	for listener == nil {
		if !wait.Sleep(ctx, time.Second) {
			return
		}
		listener, _ = d.listenHTTP(address)
	}
	// With one request to a connection, an answer fits the socket's buffer, and so a
	// caller that does not read holds up no other scrape.
	server := d.newServer(keepConnection(d.httpHandler()))
	server.ReadTimeout = stallLimit
	server.SetKeepAlivesEnabled(false)
	conns := crowd.New(crowd.Limits{Open: maxHTTPConnections, Untrusted: maxHTTPConnections, Stall: stallLimit})
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	_ = server.Serve(conns.Bound(server, listener)) // it ends only by Close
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
		if status := d.Status(); !status.Ready {
			words := append([]string{"not ready"}, health.Codes(status.Problems)...)
			http.Error(w, strings.Join(words, " "), http.StatusServiceUnavailable)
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
