package agent

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/internal/slots"
	"regkeep/agent/internal/tokenset"
	"regkeep/reconcile"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/definitions"
	"regkeep/registry/nomad"
	"regkeep/tokens/wait"
)

// session is the daemon under one set of settings.
type session struct {
	*daemon
	settings *config.Settings
	consul   *consul.Client
	nomad    *nomad.Client
	dataDir  *dataDirectory
	sources  config.TokenSources
	wake     wait.Signal
	// boundTo is the node that the loop last tied the leases to.
	boundTo string
	// nextPruning is when the loop next drops what the log no longer needs.
	nextPruning time.Time

	// Until the leases are known to be this node's, the keepers are nil or provisional,
	// and the controller is nil.
	keepers    atomic.Pointer[tokenset.Set]
	slots      atomic.Pointer[slots.Slots]
	controller atomic.Pointer[reconcile.Reconciler]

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
	settings.ConsulBudget = d.budget
	s.consul, s.nomad, err = Clients(settings, settings.DryRun)
	if err != nil {
		return nil, setupError{err}
	}
	s.consul.TellAccessors(d.log.NoteAccessor)
	if err := s.openSources(); err != nil {
		return nil, err
	}
	s.dataDir = openDataDirectory(DataDir(settings), s.wake.Notify)
	return s, nil
}

func (s *session) close() {
	s.dataDir.close()
	s.consul.CloseIdle()
}

// run works until ctx ends. With strict, a data directory in the settings that turns
// out to be another agent's is an error.
func (s *session) run(ctx context.Context, strict bool) error {
	defer s.close()
	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	background.Go(func() { s.consul.WatchReplication(ctx, s.wake.Notify) })

	if !s.ownerVerified {
		if err := s.verifyLeaseOwner(ctx); err != nil || ctx.Err() != nil {
			return err
		}
		s.ownerVerified = true
	}
	defer s.startKeepers(ctx, false)()
	background.Go(func() { s.store.WatchEnded(ctx, s.consul) })
	if s.settings.FleetPrefix != "" {
		background.Go(func() { s.keepSurveying(ctx) })
	}
	declared := s.watchDeclarations(ctx, &background)

	for ctx.Err() == nil {
		if err := s.control(ctx, declared, strict); err != nil {
			return err
		}
		strict = false
	}
	return nil
}

// control runs one controller, until ctx ends or another data directory has been found.
func (s *session) control(ctx context.Context, declared declarations, strict bool) error {
	mirror := s.dataDir.mirror()
	if mirror != nil && s.settings.RealTime && !mirror.RealTime() {
		s.logger.Info("the race guard has no real-time priority, so on a busy machine it can miss an owner's write",
			"remedy", "allow priority 1, as with LimitRTPRIO=1 in a systemd unit")
	}
	r := reconcile.New(reconcile.Options{
		Consul: s.consul, Nomad: s.nomad, DataDir: s.dataDir.dir(), Mirror: mirror, Log: s.log, Logger: s.logger,
		Rules: Rules(s.settings), DryRun: s.settings.DryRun, GC: s.settings.GC, Wake: s.wake.Notify,
	})
	defer r.Close()
	s.controller.Store(r)
	return s.loop(ctx, r, declared, strict)
}

// declarations has the last reading of each name's services directory.
type declarations map[string]*atomic.Pointer[registry.Declarations]

// of returns nil for a name without a directory.
func (d declarations) of(name string) *registry.Declarations {
	if last := d[name]; last != nil {
		return last.Load()
	}
	return nil
}

func (s *session) watchDeclarations(ctx context.Context, background *sync.WaitGroup) declarations {
	declared := declarations{}
	for _, t := range s.settings.Tokens() {
		if t.ServicesDir == "" {
			continue
		}
		last := new(atomic.Pointer[registry.Declarations])
		last.Store(&registry.Declarations{Unreadable: true}) // until it has been read
		declared[t.Name] = last
		background.Go(func() {
			definitions.Watch(ctx, t.ServicesDir, func(d *registry.Declarations) { last.Store(d); s.wake.Notify() })
		})
	}
	return declared
}

// entries is empty while the session is starting.
func (s *session) entries() []report.EntryStatus {
	if r := s.controller.Load(); r != nil {
		return r.Entries()
	}
	return nil
}
