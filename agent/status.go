package agent

import (
	"context"
	"time"

	"regkeep/agent/control"
	"regkeep/agent/internal/metrics"
	"regkeep/agent/internal/slots"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/registry/intent"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// History implements control.Daemon.
func (d *daemon) History(_ context.Context, n int) ([]intent.Event, error) {
	return d.log.History(max(n, 0))
}

// Status implements control.Daemon.
func (d *daemon) Status() *control.Status {
	settings := d.settings()
	step := d.reports.read()
	status := &control.Status{
		Version: d.Version, Node: step.Self.Node, Datacenter: step.Self.Datacenter, ConsulVersion: step.Self.Version,
		DryRun: settings.DryRun, GC: settings.GC, Adopting: d.dataDir.mirror() != nil, LastPass: step.Synced,
		Tokens:   []control.TokenStatus{},
		Slots:    append([]slots.Held{}, d.slots().List()...),
		Entries:  append([]report.EntryStatus{}, d.controller.Entries()...),
		Orphans:  []*orphan.Orphan{},
		Problems: d.health.Check(),
	}
	for _, o := range step.Orphans {
		if o.Result != orphan.Removed && o.Result != orphan.Kept {
			status.Orphans = append(status.Orphans, o)
		}
	}
	status.Proxies = d.proxies(status.Entries)
	onToken := map[secret.Fingerprint]int{}
	for i, e := range status.Entries {
		onToken[e.Token]++
		if e.Unprotected() {
			status.Unprotected++
		}
		status.Entries[i].Accessor = d.log.AccessorOf(e.Token)
	}
	// The last report does not stand for the present while the servers are out, or the loop is held up.
	status.Ready = step.Complete && !problem.ConsulServers.In(status.Problems) && !problem.Stalled.In(status.Problems)
	for _, k := range d.keepers.Now().All() {
		state := k.State()
		status.Ready = status.Ready && (state.Ready || k.OfService())
		add := func(token secret.Token, source, name string, dead bool, expires, rotates time.Time) {
			if dead {
				name = "dead"
			} else if !expires.IsZero() && time.Now().After(expires) {
				name = "expired" // it works until its issuer has revoked it
			}
			if fingerprint := token.Fingerprint(); fingerprint != "" {
				status.Tokens = append(status.Tokens, control.TokenStatus{
					Role: k.Role(), Source: source, Fingerprint: fingerprint, State: name, Expires: expires,
					Rotates: rotates, Entries: onToken[fingerprint], Accessor: d.log.AccessorOf(fingerprint),
				})
			}
		}
		add(state.Current, state.CurrentSource, "current", state.Dead, state.Expires, state.Rotates)
		for _, old := range state.Retiring {
			add(old.Token, old.Source, "retiring", old.Dead && !old.Expired, old.Expires, time.Time{})
		}
	}
	return status
}

// gauges is the status as the metrics take it.
func (d *daemon) gauges() metrics.Gauges {
	status := d.Status()
	g := metrics.Gauges{
		Version: status.Version, Ready: status.Ready, DryRun: status.DryRun, LastSync: status.LastPass,
		Entries: status.Entries, Orphans: status.Orphans, Problems: status.Problems, Keepers: d.keepers.Now().All(),
		Proxies: status.Proxies,
	}
	if mirror := d.dataDir.mirror(); mirror != nil {
		g.RealTime = new(mirror.RealTime())
	}
	return g
}
