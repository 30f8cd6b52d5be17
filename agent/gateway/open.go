package gateway

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"time"

	"regkeep/tokens/wait"
)

// This file opens the listeners, and tries again where it cannot. server.go serves on them.

const listenAgainEvery = time.Second

// Open serves on the sockets that systemd passed, or else on the addresses. Either address may be empty. One that
// cannot be bound is tried again until it can, and ListenError reports it meanwhile. Stop is as for Serve.
func (g *Gateway) Open(httpAddr, grpcAddr string, passed []*os.File) (stop func()) {
	forGRPC, forHTTP := takeSocket(passed, grpcAddr)
	var stops []func()
	if httpAddr == "" {
		stops = append(stops, TurnAway(forHTTP))
	} else {
		stops = append(stops, g.open(&g.http, httpAddr, forHTTP, g.Serve))
	}
	if grpcAddr != "" {
		stops = append(stops, g.open(&g.grpc, grpcAddr, forGRPC, g.ServeGRPC))
	}
	// Together, so that neither accepts a call that the other's drain would end at once.
	return func() {
		var stopping sync.WaitGroup
		for _, stop := range stops {
			stopping.Go(stop)
		}
		stopping.Wait()
	}
}

func (g *Gateway) open(d *door, setting string, passed []*os.File, serve func(net.Listener) (stop func())) (stop func()) {
	drain := func() {}
	listen := func() bool {
		listener, err := g.listen(setting, passed)
		if err != nil {
			d.listenErr.Store(&err)
			return false
		}
		drain = serve(listener)
		d.listenErr.Store(nil)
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

// listen leaves the agent's xDS port alone also while the agent is down, or the agent could not start again.
func (g *Gateway) listen(setting string, passed []*os.File) (net.Listener, error) {
	if g.mesh != nil && len(passed) == 0 {
		if agent := g.mesh.Backend(); agent != nil && slices.Contains([]string{agent.Own.URL.Host, agent.Own.Address}, setting) {
			return nil, fmt.Errorf("%s is the Consul agent's own xDS address; give the gateway another", setting)
		}
	}
	return Listen(setting, passed)
}

// ListenError says why the gateway is not listening, if Open has not succeeded.
func (g *Gateway) ListenError() error {
	if err := cmp.Or(g.http.listenErr.Load(), g.grpc.listenErr.Load()); err != nil {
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
