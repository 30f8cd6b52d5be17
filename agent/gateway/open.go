package gateway

import (
	"context"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"regkeep/tokens/wait"
)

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
