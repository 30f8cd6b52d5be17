package agent

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
)

// serve opens the daemon's listeners, and returns how to close them.
func (d *daemon) serve(settings *config.Settings) (stop func(), err error) {
	var servers []*http.Server
	var running sync.WaitGroup
	start := func(listener net.Listener, handler http.Handler) {
		server := &http.Server{
			Handler: handler, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute,
			ErrorLog: d.logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
		}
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
		_ = os.Remove(filepath.Join(settings.StateDir, socketName))
	}

	control, err := listenControl(settings.StateDir)
	if err != nil {
		stopGateway()
		return nil, badSetup("-state-dir: %w; give a directory that can hold a socket", err)
	}
	start(control, d.controlHandler())
	if settings.HTTP != "" {
		listener, err := net.Listen("tcp", settings.HTTP)
		if err != nil {
			stop()
			return nil, badSetup("-http: %w; choose a free address", err)
		}
		start(listener, d.httpHandler())
	}
	return stop, nil
}

// httpHandler is read-only, and shows nothing of any one service.
func (d *daemon) httpHandler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", d.metrics.handler())
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if !d.alive() {
			http.Error(w, "the loop is stuck", http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if status := d.status(); !status.Ready {
			http.Error(w, strings.Join(append([]string{"not ready"}, problemCodes(status)...), " "), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ready")
	})
	return mux
}
