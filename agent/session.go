package agent

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/internal/tokenset"
	"regkeep/reconcile"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/definitions"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens"
	"regkeep/tokens/wait"
)

// session is the daemon under one set of settings.
type session struct {
	*daemon
	settings *config.Settings
	consul   *consul.Client
	nomad    *nomad.Client
	mirror   *datadir.Mirror
	specs    []tokenset.Spec
	vault    *tokens.Vault
	wake     wait.Signal
	// boundTo is the node that the loop last tied the leases to.
	boundTo string

	// These two are nil until the leases are known to be this node's.
	keepers    atomic.Pointer[tokenset.Set]
	controller atomic.Pointer[reconcile.Reconciler]

	declared     atomic.Pointer[registry.Declarations]
	syncRequests atomic.Uint64
	reports      reportStore
	// beat is when the loop last showed that it is not stuck.
	beat atomic.Pointer[time.Time]
}

// newSession builds clients and opens the data directory. It contacts no server.
func (d *daemon) newSession(settings *config.Settings) (*session, error) {
	s := &session{daemon: d, settings: settings, wake: wait.NewSignal()}
	s.beat.Store(new(time.Now()))
	var err error
	s.consul, s.nomad, err = Clients(settings, settings.DryRun)
	if err != nil {
		return nil, setupError{err}
	}
	registration, cleanup, vault, err := settings.Sources(d.store, d.logger)
	if err != nil {
		return nil, setupError{err}
	}
	s.vault = vault
	s.specs = []tokenset.Spec{{Name: tokenset.Registration, Source: registration, Sink: settings.TokenSink, OnRotate: settings.OnRotate}}
	if cleanup != nil {
		s.specs = append(s.specs, tokenset.Spec{Name: tokenset.Cleanup, Source: cleanup})
	}
	if settings.ConsulDataDir != "" {
		s.mirror, err = DataDir(settings).Follow(s.wake.Notify)
		if err != nil {
			return nil, badSetup("-consul-data-dir: %w; regkeep must run on the agent's machine, as its user", err)
		}
		if settings.RealTime && !s.mirror.RealTime() {
			d.logger.Info("the race guard has no real-time priority, so on a busy machine it can miss an owner's write", "remedy", "allow priority 1, as with LimitRTPRIO=1 in a systemd unit")
		}
	}
	return s, nil
}

func (s *session) close() {
	if s.mirror != nil {
		s.mirror.Close()
	}
}

// run works until ctx ends. In the first session, a data directory that turns out
// to be another agent's is an error.
func (s *session) run(ctx context.Context, first bool) error {
	defer s.close()
	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	if !s.ownerVerified && !s.verifyLeaseOwner(ctx) {
		return nil
	}
	s.ownerVerified = true
	keepers := tokenset.New(s.specs, tokens.Options{
		Verifier: s.consul, Inspector: s.consul, Store: s.store, Vault: s.vault,
		RotateEvery: s.settings.RotateEvery, Overlap: s.settings.Overlap, DryRun: s.settings.DryRun,
		Log: s.logger, Record: s.recordToken, Changed: s.wake.Notify,
	})
	if s.vault != nil {
		background.Go(func() { s.vault.Run(ctx) })
	}
	background.Go(func() { keepers.Run(ctx) })
	s.keepers.Store(keepers)
	background.Go(func() { s.store.WatchEnded(ctx, s.consul) })
	if dir := s.settings.ServicesDir; dir != "" {
		s.declared.Store(&registry.Declarations{Unreadable: true}) // until it has been read
		background.Go(func() {
			definitions.Watch(ctx, dir, func(d *registry.Declarations) { s.declared.Store(d); s.wake.Notify() })
		})
	}

	r := reconcile.New(reconcile.Options{
		Consul: s.consul, Nomad: s.nomad, DataDir: DataDir(s.settings), Mirror: s.mirror, Log: s.log, Logger: s.logger,
		Rules: Rules(s.settings), DryRun: s.settings.DryRun, GC: s.settings.GC, Wake: s.wake.Notify,
	})
	defer r.Close()
	s.controller.Store(r)
	return s.loop(ctx, r, keepers, first)
}

// entries is empty while the session is starting.
func (s *session) entries() []reconcile.EntryStatus {
	if r := s.controller.Load(); r != nil {
		return r.Entries()
	}
	return nil
}

func (s *session) recordToken(e tokens.Event) {
	s.log.Append(intent.Event{Action: e.Action, Kind: "token", ID: e.Role, Reason: e.Reason, Token: e.Token})
	s.wake.Notify() // the step writes the log
}
