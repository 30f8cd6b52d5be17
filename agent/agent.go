// Package agent is the daemon: it ties tokens, the controller and operators together.
//
// One loop runs the controller's steps. Everything else only wakes it: a file event,
// an answer to a blocking query, a new token. After each step the loop tells the token
// keepers which old tokens are still needed, and publishes the report that status,
// metrics and rotate read.
//
// The daemon owns its state, its listeners, the controller and the reports for its whole life.
// A reload replaces only the clients and the keepers whose settings have changed: see reload.go.
// Stopping deregisters and revokes nothing.
package agent

import (
	"context"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/agent/fleet"
	"regkeep/agent/gateway"
	"regkeep/agent/internal/health"
	"regkeep/agent/internal/metrics"
	"regkeep/agent/internal/slots"
	"regkeep/agent/internal/tokenset"
	"regkeep/agent/logs"
	"regkeep/reconcile"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// Options configure a daemon.
type Options struct {
	Version string
	// Load returns the settings, at the start and on each reload.
	Load func() (*config.Settings, error)
	// Resume is config.Loader.Resume.
	Resume func(host string) (settings *config.Settings, edited bool)
	Reload <-chan os.Signal
	Logs   io.Writer
}

type daemon struct {
	Options
	logger  hclog.Logger
	log     *intent.Log
	store   *tokens.Store
	state   stateDir
	network connect.Network

	// inForce has the settings, and the clients that were made from them. It is never nil.
	inForce atomic.Pointer[parts]
	// changing is held while inForce and the keepers are replaced. It guards slotsJob.
	changing sync.Mutex
	keepers  *tokenset.Set
	slotsJob wait.Job[*slots.Slots]
	dataDir  dataDirectory
	// agentName is what the agent last called itself.
	agentName atomic.Pointer[string]
	// resumed says that the agent's name has put the last good settings in force.
	resumed wait.Signal

	// turn is held by each step of the controller, and by an undo while it writes.
	turn         sync.Mutex
	controller   reconcile.Reconciler
	wake         wait.Signal
	syncRequests atomic.Uint64
	reports      reportStore
	servers      serverWatch
	surveys      surveys
	// beat is when the loop last showed that it is not stuck.
	beat atomic.Pointer[time.Time]

	refused    atomic.Pointer[problem.Problem] // why the settings file is not in force
	httpClosed atomic.Pointer[problem.Problem] // why -http is not listening
	health     *health.Set
	metrics    *metrics.Metrics
	publisher  *fleet.Publisher
	gateway    *gateway.Gateway // nil without -gateway and -gateway-grpc
	mesh       mesh
	proxyWatch proxyWatch
}

// Run runs the daemon until ctx ends. It does not need any server to be up.
func Run(ctx context.Context, o Options) error {
	d := newDaemon(o)
	if err := d.open(); err != nil {
		return err
	}
	defer d.close()
	stopServing, err := d.serve(d.settings())
	if err != nil {
		return err
	}
	defer stopServing()
	return d.run(ctx)
}

func newDaemon(o Options) *daemon {
	d := &daemon{Options: o, network: connect.Network{Budget: consul.NewBudget()}, wake: wait.NewSignal()}
	d.dataDir.changed, d.surveys.evicted = d.wake.Notify, map[string]secret.Token{}
	d.metrics, d.publisher = metrics.New(d.gauges), fleet.NewPublisher(d.lookForFleet)
	d.resumed, d.mesh.extender = wait.NewSignal(), extender{d}
	d.beat.Store(new(time.Now()))
	return d
}

// open reads the settings and the state, and makes the clients. It contacts no server.
func (d *daemon) open() error {
	settings, err := d.firstSettings()
	if err != nil {
		return err
	}
	if err := d.openState(settings.StateDir); err != nil {
		return err
	}
	d.keepers = tokenset.New(tokens.Options{
		Store: d.store, Log: d.logger, Record: d.recordToken, Changed: d.wake.Notify, Ending: d.endStreamsOn,
	})
	d.health = d.newHealth()
	first, err := d.build(settings, ownerUnknown, parts{})
	if err != nil {
		d.close()
		return err
	}
	d.inForce.Store(first)
	d.dataDir.use(settings.DataDir())
	settings.LogWarnings(d.logger)
	return nil
}

func (d *daemon) close() {
	d.dataDir.close()
	_ = d.log.Close()
	_ = d.state.lock.Close()
}

// firstSettings falls back on the last good settings, and makes the logger.
func (d *daemon) firstSettings() (*config.Settings, error) {
	settings, refused := d.Load()
	edited := false
	if refused != nil {
		settings, edited = d.Resume("")
	}
	if settings == nil {
		return nil, config.BadSetup("%w", refused)
	}
	d.logger = logs.New(d.Logs, settings.LogLevel, settings.LogJSON)
	if edited {
		d.refuseSettings("the settings were refused at the start, and the last good ones are in force", refused)
	} else if refused != nil {
		d.logger.Warn("starting all the same, so that the leases are renewed", "error", refused)
	}
	return settings, nil
}

// holdsTokens is false at a first start, which fails on any wrong setting. A later one carries on
// with what works, since the node may by then depend on the daemon's tokens.
func (d *daemon) holdsTokens() bool { return len(d.store.Tokens()) > 0 }

// run does the daemon's work and takes reloads, until ctx ends or the loop fails.
func (d *daemon) run(ctx context.Context) error {
	d.logger.Info("started", "version", d.Version, "state_dir", d.settings().StateDir, "dry_run", d.settings().DryRun)
	defer d.store.Close() // a mint that is abandoned can leave a token that never expires
	defer d.stopKeepers()
	d.rememberSettings()
	defer inBackground(ctx, d.feedWatchdog, d.publisher.Run, d.keepSurveying, d.watchKeptFiles, d.watchProxies)()

	l := &loop{daemon: d, declared: declarations{}}
	if !d.holdsTokens() {
		l.unproven = d.settings()
	}
	// A step must not go on with a client that has been replaced, as by one for a dry run.
	var looping wait.Job[*consul.Client]
	failed := make(chan error, 1)
	defer l.declared.watch(nil, nil)
	defer looping.Stop()
	defer d.notify(systemd.SdNotifyStopping)
	for {
		client := d.consul()
		looping.Keep(client, func(ctx context.Context) {
			if err := l.run(ctx, client); err != nil && len(failed) == 0 {
				failed <- err
			}
		})
		d.notify(systemd.SdNotifyReady) // without waiting for a server, so that the order of units does not matter
		select {
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return err
		case <-d.Reload:
			d.reload()
		case <-d.resumed:
		}
	}
}

// inBackground runs jobs until ctx ends or stop is called. stop returns when all have ended.
func inBackground(ctx context.Context, jobs ...func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	for _, job := range jobs {
		running.Go(func() { job(ctx) })
	}
	return func() { cancel(); running.Wait() }
}
