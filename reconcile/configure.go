package reconcile

import (
	"reflect"
	"time"

	"regkeep/reconcile/guard"
	"regkeep/reconcile/internal/apply"
	"regkeep/reconcile/internal/extension"
	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/reconcile/internal/ttl"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/tokens/secret"
)

// New returns a configured Reconciler.
func New(o Options) *Reconciler {
	r := &Reconciler{}
	r.Configure(o)
	return r
}

// Configure puts options in force from the next step on. New rules keep all that is known, and so
// every grace. With another client or data directory, or a change of DryRun, the node is read from
// the start. The notices last through that, and so does the guard of a write that timed out.
// The Log, the Logger and Wake must stay those of the first call.
func (r *Reconciler) Configure(o Options) {
	sameNode := o.Consul == r.Consul && o.Nomad == r.Nomad && o.DataDir == r.DataDir && o.Mirror == r.Mirror
	switch {
	case r.observer == nil:
		r.syncer = intentlog.NewSyncer(intentlog.History{Log: o.Log, Logger: o.Logger})
		r.late = guard.NewLate(func(key registry.Key, raced bool, err error) {
			// This runs beside the steps, so it touches only the history and the notices.
			apply.Applier{History: r.syncer.History, Notices: &r.notices}.NoteLate(key, raced, err)
			o.Wake()
		})
		r.start(o)
	case !sameNode || o.DryRun != r.DryRun:
		r.stop()
		r.start(o)
	case o.GC != r.GC || !reflect.DeepEqual(o.Rules, r.Rules):
		r.Rules, r.GC = o.Rules, o.GC
		r.facts.Policy.Rules, r.facts.GC = o.Rules, o.GC
		r.planAnew()
	}
}

// planAnew drops every plan that was made under earlier settings, before any of it is carried out.
func (r *Reconciler) planAnew() {
	r.synced.steps = nil
	r.units.replanAll()
	r.pace.syncAtOnce()
}

func (r *Reconciler) start(o Options) {
	r.Options, r.units, r.pace, r.fights = o, newUnits(), newPace(), task.Fights{}
	r.input, r.synced = inputState{refused: map[secret.Token]time.Time{}}, syncState{}
	r.writes = writeState{each: firstWriteTime, paused: map[secret.Token]time.Time{}}
	r.awaitSync = map[secret.Fingerprint]bool{}
	r.entries.Clear()
	if o.Mirror != nil {
		r.synced.overflows = o.Mirror.Overflows()
	}
	r.prober, r.witness = tokenhealth.NewProber(o.Consul, o.ProbeAll), tokenhealth.NewWitness(o.Consul, o.Log)
	r.syncer.Use(o.DataDir)
	r.syncer.Configured = o.Configured
	r.observer = observe.New(observe.Options{
		Consul: o.Consul, Nomad: o.Nomad, DataDir: o.DataDir, Mirror: o.Mirror, Wake: o.Wake,
		Listed: func(key registry.Key) bool { return r.units.cache.Lists(key) },
	})
	r.facts = plan.Facts{
		Policy: scope.Policy{Rules: o.Rules}, GC: o.GC, DryRun: o.DryRun,
		HasFiles: r.observer.Files() != nil, Unguarded: o.Mirror == nil && !o.DryRun,
		Status: r.prober.Status, Rights: tokenhealth.Rights{}, Record: o.Log.Entries.Get, Retries: task.Retries{}, Writes: task.Writes{},
		Untied: o.Log.Untied.Get, Withdrawal: o.Log.Withdrawn.Get, Had: o.Log.Rights.Get, Unasked: r.witness.Failure,
	}
	r.extensions = extension.NewTracker(o.Consul, r.syncer.History)
	r.cleaner = orphan.NewCleaner(r.observer, o.Log, &r.facts)
	if o.Mirror != nil && !o.DryRun {
		r.watchdog = ttl.Start(ttl.Options{History: r.syncer.History, Consul: o.Consul, Files: o.Mirror, Recorded: o.Wake})
		r.facts.Unrecorded = r.watchdog.Unrecorded
	}
}

// Close ends the background work. The Reconciler cannot be used after it.
func (r *Reconciler) Close() {
	if r.observer != nil {
		r.late.Close()
		r.stop()
	}
}

// stop ends what start began.
func (r *Reconciler) stop() {
	r.observer.Close()
	if r.watchdog != nil {
		r.watchdog.Stop()
	}
	r.watchdog = nil
}
