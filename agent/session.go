package agent

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/agent/config"
	"regkeep/reconcile"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/definitions"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// The roles of the two tokens.
const (
	roleRegistration = "registration"
	roleCleanup      = "cleanup"
)

// session is the daemon under one set of settings.
type session struct {
	*daemon
	settings *config.Settings
	consul   *consul.Client
	nomad    *nomad.Witness
	mirror   *datadir.Mirror
	sources  []source
	vault    *tokens.Vault
	wake     alarm

	keepers  atomic.Pointer[[]keeper] // one for each source, then any for former roles; nil until the leases are tied to this node
	declared atomic.Pointer[registry.Declarations]
	board    board
	// beat is when the loop last showed that it is not stuck.
	beat atomic.Pointer[time.Time]
}

type source struct {
	role string
	tokens.Source
}

type keeper struct {
	role string
	// former is set for a role that the settings no longer have. Its tokens retire.
	former bool
	*tokens.Keeper
}

// newSession builds clients and opens the data directory. It contacts no server.
func (d *daemon) newSession(settings *config.Settings) (*session, error) {
	s := &session{daemon: d, settings: settings, wake: newAlarm()}
	s.beat.Store(new(time.Now()))
	var err error
	if s.consul, s.nomad, err = Clients(settings, settings.DryRun); err != nil {
		return nil, setupError{err}
	}
	registration, cleanup, vault, err := settings.Sources(d.store, d.logger)
	if err != nil {
		return nil, setupError{err}
	}
	s.vault, s.sources = vault, []source{{roleRegistration, registration}}
	if cleanup != nil {
		s.sources = append(s.sources, source{roleCleanup, cleanup})
	}
	if settings.ConsulDataDir != "" {
		if s.mirror, err = DataDir(settings).Follow(s.wake.ring); err != nil {
			return nil, badSetup("-consul-data-dir: %w; regkeep must run on the agent's machine, as its user", err)
		}
		if !s.mirror.RealTime() {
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

	if !s.claimed {
		if s.claimed = s.claimLeases(ctx); !s.claimed {
			return nil
		}
	}
	keepers := s.newKeepers()
	if s.vault != nil {
		background.Go(func() { s.vault.Run(ctx) })
	}
	for _, k := range keepers {
		background.Go(func() { k.Run(ctx) })
	}
	s.keepers.Store(&keepers)
	background.Go(func() { s.store.WatchEnded(ctx, s.consul) })
	if dir := s.settings.ServicesDir; dir != "" {
		s.declared.Store(&registry.Declarations{Unreadable: true}) // until it has been read
		background.Go(func() {
			definitions.Watch(ctx, dir, func(d *registry.Declarations) { s.declared.Store(d); s.wake.ring() })
		})
	}
	background.Go(func() { s.pollHealth(ctx) })

	r := reconcile.New(reconcile.Options{
		Consul: s.consul, Nomad: s.nomad, DataDir: DataDir(s.settings), Mirror: s.mirror, Log: s.log, Logger: s.logger,
		Rules: Rules(s.settings), DryRun: s.settings.DryRun, GC: s.settings.GC, Wake: s.wake.ring,
	})
	defer r.Close()
	return s.loop(ctx, r, keepers, first)
}

func (s *session) newKeepers() []keeper {
	sources := slices.Clone(s.sources)
	if len(sources) == 1 && slices.Contains(s.store.Roles(), roleCleanup) {
		sources = append(sources, source{roleCleanup, tokens.Static("none", secret.Token{})})
	}
	var keepers []keeper
	for i, src := range sources {
		o := tokens.Options{
			Role: src.role, Source: src.Source, Verifier: s.consul, Inspector: s.consul, Store: s.store, Vault: s.vault,
			RotateEvery: s.settings.RotateEvery, Overlap: s.settings.Overlap, DryRun: s.settings.DryRun,
			Log: s.logger, Record: s.recordToken, Changed: s.wake.ring,
		}
		if src.role == roleRegistration {
			o.Sink, o.OnRotate = s.settings.TokenSink, s.settings.OnRotate
		}
		keepers = append(keepers, keeper{role: src.role, former: i >= len(s.sources), Keeper: tokens.NewKeeper(o)})
	}
	return keepers
}

func (s *session) recordToken(e tokens.Event) {
	s.log.Append(intent.Event{Action: e.Action, Kind: "token", ID: e.Role, Reason: e.Reason, Token: e.Token})
	s.wake.ring() // the pass writes the log
}
