package agent

import (
	"slices"
	"time"

	"regkeep/agent/internal/metrics"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// Status is what `regkeep status -json` prints.
type Status struct {
	Version       string    `json:"version"`
	Node          string    `json:"node"`
	Datacenter    string    `json:"datacenter"`
	ConsulVersion string    `json:"consul_version"`
	DryRun        bool      `json:"dry_run"`
	GC            bool      `json:"gc"`
	Adopting      bool      `json:"adopting"` // the data directory is being read
	Ready         bool      `json:"ready"`
	LastPass      time.Time `json:"last_pass,omitzero"`

	Tokens   []TokenStatus        `json:"tokens"`
	Slots    []SlotStatus         `json:"slots"`
	Entries  []report.EntryStatus `json:"entries"`
	Orphans  []*orphan.Orphan     `json:"orphans"`
	Problems []problem.Problem    `json:"problems"`
}

// TokenStatus describes one token that regkeep holds.
type TokenStatus struct {
	Role        string             `json:"role"`
	Source      string             `json:"source"`
	Fingerprint secret.Fingerprint `json:"fingerprint"`
	State       string             `json:"state"` // current, retiring, expired or dead
	Expires     time.Time          `json:"expires,omitzero"`
	Rotates     time.Time          `json:"rotates,omitzero"`
	Entries     int                `json:"entries"`
	Accessor    string             `json:"accessor,omitempty"`
}

// SlotStatus says which token regkeep last put in one of the Consul agent's slots.
type SlotStatus struct {
	Slot  string             `json:"slot"`
	Role  string             `json:"role"`
	Token secret.Fingerprint `json:"token"`
}

// Troubled reports whether anything is wrong that an operator should look at.
func (s *Status) Troubled() bool {
	return len(s.Problems) > 0 || !s.Ready ||
		slices.ContainsFunc(s.Orphans, func(o *orphan.Orphan) bool { return o.Result != orphan.Waiting }) ||
		slices.ContainsFunc(s.Entries, func(e report.EntryStatus) bool {
			return e.State == report.StateStranded || e.State == report.StateDrift || s.DryRun && e.State == report.StateMoving
		})
}

func (d *daemon) status() *Status {
	s := d.session.Load()
	step := s.reports.read()
	status := &Status{
		Version: d.Version, Node: step.Self.Node, Datacenter: step.Self.Datacenter, ConsulVersion: step.Self.Version,
		DryRun: s.settings.DryRun, GC: s.settings.GC, Adopting: s.dataDir.mirror() != nil, LastPass: step.Synced,
		Tokens:   []TokenStatus{},
		Slots:    []SlotStatus{},
		Entries:  append([]report.EntryStatus{}, s.entries()...),
		Orphans:  []*orphan.Orphan{},
		Problems: d.health.Check(),
	}
	for _, o := range step.Orphans {
		if o.Result != orphan.Removed && o.Result != orphan.Kept {
			status.Orphans = append(status.Orphans, o)
		}
	}
	if agentSlots := s.slots.Load(); agentSlots != nil {
		for _, held := range agentSlots.List() {
			status.Slots = append(status.Slots, SlotStatus(held))
		}
	}
	onToken := map[secret.Fingerprint]int{}
	for i, e := range status.Entries {
		onToken[e.Token]++
		status.Entries[i].Accessor = d.log.AccessorOf(e.Token)
	}
	// The last report does not stand for the present while the servers are out, or the loop is held up.
	status.Ready = step.Complete && !slices.ContainsFunc(status.Problems, func(p problem.Problem) bool {
		return p.Code == problem.ConsulServers || p.Code == problem.Stalled
	})
	for _, k := range s.keepers.Load().All() {
		state := k.State()
		status.Ready = status.Ready && (state.Ready || k.OfService())
		add := func(token secret.Token, source, name string, dead bool, expires, rotates time.Time) {
			if dead {
				name = "dead"
			} else if !expires.IsZero() && time.Now().After(expires) {
				name = "expired" // it works until its issuer has revoked it
			}
			if fingerprint := token.Fingerprint(); fingerprint != "" {
				status.Tokens = append(status.Tokens, TokenStatus{k.Role(), source, fingerprint, name, expires, rotates, onToken[fingerprint], d.log.AccessorOf(fingerprint)})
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
	s, status := d.session.Load(), d.status()
	g := metrics.Gauges{
		Version: status.Version, Ready: status.Ready, DryRun: status.DryRun, LastSync: status.LastPass,
		Entries: status.Entries, Orphans: status.Orphans, Problems: status.Problems, Keepers: s.keepers.Load().All(),
	}
	if mirror := s.dataDir.mirror(); mirror != nil {
		g.RealTime = new(mirror.RealTime())
	}
	return g
}
