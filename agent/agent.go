// Package agent is the daemon: it ties tokens, the controller and operators together.
//
// One loop runs the controller's steps. Everything else only wakes it: a file event,
// an answer to a blocking query, a new token. After each step the loop tells the token
// keepers which old tokens are still needed, and publishes the report that status,
// metrics and rotate read.
//
// A daemon owns what lasts as long as the process: the state directory, its
// control socket and the listeners. A session owns what the settings describe,
// and is replaced on a reload. Stopping deregisters and revokes nothing.
//
// The package also has what the other commands use: Control, the client of the control
// socket, and for those that need no daemon, Clients, BorrowTokens and UndoAll.
package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/fleet"
	"regkeep/agent/gateway"
	"regkeep/agent/internal/health"
	"regkeep/agent/internal/metrics"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens"
	"regkeep/tokens/problem"
)

// ErrSetup marks an error that only a change of the settings will mend.
var ErrSetup = errors.New("bad set-up")

type setupError struct{ error }

func (e setupError) Unwrap() []error { return []error{e.error, ErrSetup} }

func badSetup(format string, args ...any) error { return setupError{fmt.Errorf(format, args...)} }

// Options configure a daemon.
type Options struct {
	Version string
	// Load returns the settings, at the start and on each reload.
	Load func() (*config.Settings, error)
	// Resume is config.Loader.Resume.
	Resume func() (settings *config.Settings, edited bool)
	Reload <-chan os.Signal
	Logs   io.Writer
}

type daemon struct {
	Options
	logger hclog.Logger
	log    *intent.Log
	store  *tokens.Store
	state  stateDir
	// budget counts the requests at the Consul agent, across reloads.
	budget *consul.Budget
	// ownerVerified is set once the stored leases are known to be this node's. Sessions
	// use it in turn.
	ownerVerified bool
	// turn is held by each step of the controller, and by an undo while it writes.
	turn    sync.Mutex
	surveys surveys

	session    atomic.Pointer[session]
	reloaded   atomic.Pointer[problem.Problem] // why the settings file is not in force
	httpClosed atomic.Pointer[problem.Problem] // why -http is not listening
	health     *health.Set
	metrics    *metrics.Metrics
	publisher  *fleet.Publisher
	gateway    *gateway.Gateway // nil without -gateway
}

// Run runs the daemon until ctx ends. It does not need any server to be up.
func Run(ctx context.Context, o Options) error {
	settings, refused := o.Load()
	edited := false
	if refused != nil {
		settings, edited = o.Resume()
	}
	if settings == nil {
		return setupError{refused}
	}
	d := &daemon{Options: o, logger: settings.Logger(o.Logs), budget: consul.NewBudget()}
	if edited {
		d.refuseSettings("the settings were refused at the start, and the last good ones are in force", refused)
	} else if refused != nil {
		d.logger.Warn("starting all the same, so that the leases are renewed", "error", refused)
	}
	d.metrics, d.publisher = metrics.New(d.gauges), fleet.NewPublisher(d.lookForFleet)

	lock, err := intent.Lock(settings.StateDir)
	if errors.Is(err, intent.ErrLocked) {
		return fmt.Errorf("-state-dir %w; stop that one, or give this one another directory", err)
	} else if err != nil {
		return badSetup("-state-dir: %w; give a directory of its own that this user may write", err)
	}
	defer func() { _ = lock.Close() }()
	d.log, err = intent.Open(settings.StateDir)
	if err != nil {
		return fmt.Errorf("open the intent log: %w", err)
	}
	defer func() { _ = d.log.Close() }()
	d.store, err = tokens.OpenStore(settings.StateDir, d.logger)
	if err != nil {
		return fmt.Errorf("open the leases: %w", err)
	}
	d.state.path, d.state.lock = settings.StateDir, lock
	d.log.WriteOnlyIf(lock.Hold)
	d.store.WriteOnlyIf(lock.Hold)
	d.health = d.newHealth()

	s, err := d.newSession(settings)
	if err != nil {
		return err
	}
	d.session.Store(s)
	stopServing, err := d.serve(settings)
	if err != nil {
		s.close()
		return err
	}
	defer stopServing()
	defer d.store.AwaitAnswers() // a mint that is abandoned can leave a token that never expires

	d.logger.Info("started", "version", o.Version, "state_dir", settings.StateDir, "dry_run", settings.DryRun)
	return d.supervise(ctx, s)
}

// holdsTokens is false at a first start, which fails on any wrong setting. A later one carries on
// with what works, since the node may by then depend on the daemon's tokens.
func (d *daemon) holdsTokens() bool { return len(d.store.Tokens()) > 0 }

// supervise runs sessions, one after another, until ctx ends or one fails.
func (d *daemon) supervise(ctx context.Context, s *session) error {
	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	background.Go(func() { d.feedWatchdog(ctx) })
	background.Go(func() { d.keepState(ctx) })
	background.Go(func() { d.publisher.Run(ctx) })
	defer d.notify(stopping)

	for strict := !d.holdsTokens(); ; strict = false {
		if err := s.settings.Remember(); err != nil {
			d.logger.Warn("could not keep a copy of the settings", "error", err)
		}
		sessionCtx, end := context.WithCancel(ctx)
		done := make(chan error, 1)
		go func() { done <- s.run(sessionCtx, strict) }()
		d.notify(ready)

		var next *session
		for next == nil {
			select {
			case err := <-done:
				end()
				d.logger.Debug("stopped")
				return err
			case <-d.Reload:
				next = d.reload(s.settings)
			}
		}
		end()
		<-done
		s = next
		d.session.Store(s)
	}
}

// reload returns a session for the new settings, or nil if they are bad.
func (d *daemon) reload(old *config.Settings) *session {
	settings, err := d.Load()
	if err == nil {
		err = fixedSettingsOf(old).checkReload(settings)
	}
	var s *session
	if err == nil {
		s, err = d.newSession(settings)
	}
	if err == nil {
		err = d.reloadGateway(settings)
		if err != nil {
			s.close()
		}
	}
	if err != nil {
		d.refuseSettings("the last reload was refused, and the old settings stay in force", err)
		return nil
	}
	d.reloaded.Store(nil)
	d.logger.SetLevel(hclog.LevelFromString(settings.LogLevel))
	d.logger.Info("settings reloaded")
	return s
}

func (d *daemon) refuseSettings(outcome string, err error) {
	d.logger.Error(outcome, "error", err)
	d.reloaded.Store(&problem.Problem{Code: problem.Config, Message: outcome + ": " + err.Error()})
}

// fixedSettings are those that a reload cannot change.
type fixedSettings struct {
	StateDir, HTTP, Gateway string
	LogJSON                 bool
}

func fixedSettingsOf(s *config.Settings) fixedSettings {
	return fixedSettings{s.StateDir, s.HTTP, s.Gateway, s.LogJSON}
}

func (f fixedSettings) checkReload(next *config.Settings) error {
	if f != fixedSettingsOf(next) {
		return errors.New("state_dir, http, gateway and log_json change only with a restart")
	}
	return nil
}
