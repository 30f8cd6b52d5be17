package agent

import (
	"context"
	"errors"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/internal/tokenset"
	"regkeep/reconcile"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const restPerTen, longestRest = 5 * time.Millisecond, 100 * time.Millisecond

// loop is what only the goroutine that takes the controller's steps uses.
type loop struct {
	*daemon
	// unproven has the settings of a first start, until the agent has been read. It is an error
	// if their data directory turns out to be another agent's.
	unproven *config.Settings
	// applied has the settings of the last step.
	applied  *config.Settings
	declared declarations
	last     reconcile.Report
	// boundTo is the node that the leases were last tied to, and boundAt the address at which it last answered.
	boundTo, boundAt string
	// nextPruning is when the log next drops what it no longer needs.
	nextPruning time.Time
}

// run takes steps until ctx ends, or a reload has replaced the client.
func (l *loop) run(ctx context.Context, client *consul.Client) error {
	defer client.CloseIdle()
	defer l.controller.Close()
	l.reports.write(reconcile.Report{}) // what an earlier client read may be of another agent
	defer inBackground(ctx, func(ctx context.Context) { client.WatchReplication(ctx, l.wake.Notify) })()
	l.awaitSameAgent(ctx, client)
	if err := l.verifyLeaseOwner(ctx); err != nil || ctx.Err() != nil {
		return err
	}
	defer inBackground(ctx, func(ctx context.Context) { l.store.WatchEnded(ctx, client) })()
	defer l.servers.watch(ctx, client)()
	due := time.NewTimer(0)
	defer due.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-due.C:
		case <-l.wake:
		}
		// The request is read before the keepers: its caller may have rotated just before making it.
		request := l.syncRequests.Load()
		p, keepers := l.settled()
		if p.consul != client {
			return nil
		}
		if err := l.step(ctx, p, keepers.States(), request); err != nil || ctx.Err() != nil {
			return err
		}
		due.Reset(time.Until(l.last.Next))
		// Each step reads every keeper. Where there are many, the events of a moment share a step.
		if tens := l.keepers.Now().Count() / 10; tens > 0 {
			wait.Sleep(ctx, min(time.Duration(tens)*restPerTen, longestRest, time.Until(l.last.Next)))
		}
	}
}

func (l *loop) step(ctx context.Context, p *parts, states tokenset.States, request uint64) error {
	l.beat.Store(new(time.Now()))
	l.servers.stepBegins()
	if l.applied != p.settings {
		l.applied = p.settings
		l.declared.watch(p.settings.Tokens(), l.wake.Notify)
		l.dataDir.use(p.settings.DataDir())
	}
	in := states.Input(l.declared.in)
	in.SyncRequest, in.UsedElsewhere = request, p.slots.Left(states.HasLease)
	l.dataDir.check(ctx, p.consul, in.Cleanup, l.last.Err != nil)
	if l.dataDir.mirror() == nil { // any entry may be on them
		in.UsedElsewhere = append(in.UsedElsewhere, states.RetiringLeases()...)
	}

	l.turn.Lock()
	l.configureController(p)
	step := l.controller.Step(ctx, in)
	l.turn.Unlock()
	l.dataDir.closeReplaced()

	drifts := firstDrift(step)
	l.servers.stepEnds(drifts != "" && drifts != firstDrift(l.last))
	step.Problems = l.servers.explain(ctx, p.consul, step.Problems)
	if ctx.Err() != nil {
		return nil
	}
	if l.unproven == p.settings && errors.Is(step.Err, datadir.ErrForeign) {
		return config.BadSetup("-consul-data-dir: %w", step.Err)
	}
	if step.Observed {
		l.unproven = nil
	}
	l.last = step
	l.recordLeaseOwner(step.Self, p.settings.Consul.Addr)
	p.slots.Note(step)
	states.Release(step)
	l.prune(step, states)
	l.metrics.Count(step)
	l.publish(step)
	return nil
}

func (l *loop) configureController(p *parts) {
	mirror, s := l.dataDir.mirror(), p.settings
	if mirror != nil && mirror != l.controller.Mirror && s.RealTime && !mirror.RealTime() {
		l.logger.Info("the race guard has no real-time priority, so on a busy machine it can miss an owner's write",
			"remedy", "allow priority 1, as with LimitRTPRIO=1 in a systemd unit")
	}
	l.controller.Configure(reconcile.Options{
		Consul: p.consul, Nomad: p.nomad, DataDir: l.dataDir.dir(), Mirror: mirror, Log: l.log, Logger: l.logger,
		Rules: s.Rules, DryRun: s.DryRun, GC: s.GC, Wake: l.wake.Notify, Configured: l.configuredEntries,
	})
}

// firstDrift describes the first entry that drifts, or is "".
func firstDrift(step reconcile.Report) string {
	for _, e := range step.Examples {
		if e.Drift {
			return e.Detail
		}
	}
	return ""
}

func (l *loop) prune(step reconcile.Report, states tokenset.States) {
	if !step.Observed || time.Now().Before(l.nextPruning) {
		return
	}
	l.nextPruning = time.Now().Add(10 * time.Minute)
	l.log.ForgetAccessors(func(token secret.Fingerprint) bool {
		return step.Use(token).Verdict(false) == reconcile.InUse || states.Has(token)
	})
	l.log.ForgetDeleted()
}

// publish makes a report the latest, and logs the problems that have begun or ended.
func (d *daemon) publish(step reconcile.Report) {
	d.reports.write(step)
	d.health.Check()
}

// awaitSettled asks for a full sync, made with tokens no older than the present ones. It returns the
// first report after that which is settled and also matches, or false if ctx ends first.
func (d *daemon) awaitSettled(ctx context.Context, matches func(reconcile.Report) bool) (reconcile.Report, bool) {
	request := d.requestSync()
	return d.reports.await(ctx, func(r reconcile.Report) bool { return r.Settled(request) && matches(r) })
}

func (d *daemon) requestSync() uint64 {
	defer d.wake.Notify()
	return d.syncRequests.Add(1)
}
