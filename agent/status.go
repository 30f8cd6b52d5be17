package agent

import (
	"slices"
	"time"

	"regkeep/reconcile"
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

	Tokens   []TokenStatus           `json:"tokens"`
	Entries  []reconcile.EntryStatus `json:"entries"`
	Orphans  []*reconcile.Orphan     `json:"orphans"`
	Problems []reconcile.Problem     `json:"problems"`
}

// TokenStatus describes one token that regkeep holds.
type TokenStatus struct {
	Role        string             `json:"role"`
	Source      string             `json:"source"`
	Fingerprint secret.Fingerprint `json:"fingerprint"`
	State       string             `json:"state"` // current, retiring or dead
	Expires     time.Time          `json:"expires,omitzero"`
	Rotates     time.Time          `json:"rotates,omitzero"`
	Entries     int                `json:"entries"`
}

// Troubled reports whether anything is wrong that an operator should look at.
func (s *Status) Troubled() bool {
	return len(s.Problems) > 0 || !s.Ready ||
		slices.ContainsFunc(s.Orphans, func(o *reconcile.Orphan) bool { return o.Result != reconcile.Waiting }) ||
		slices.ContainsFunc(s.Entries, func(e reconcile.EntryStatus) bool {
			return e.State == reconcile.StateStranded || e.State == reconcile.StateDrift || s.DryRun && e.State == reconcile.StateMoving
		})
}

func (d *daemon) status() *Status {
	s := d.session.Load()
	posted := s.board.read()
	report := posted.report
	status := &Status{
		Version: d.Version, Node: report.Self.Node, Datacenter: report.Self.Datacenter, ConsulVersion: report.Self.Version,
		DryRun: s.settings.DryRun, GC: s.settings.GC, Adopting: s.mirror != nil, LastPass: posted.lastGood,
		Tokens:   []TokenStatus{},
		Entries:  append([]reconcile.EntryStatus{}, report.Entries...),
		Orphans:  []*reconcile.Orphan{},
		Problems: []reconcile.Problem{},
	}
	for _, o := range report.Orphans {
		if o.Result != reconcile.Removed && o.Result != reconcile.Kept {
			status.Orphans = append(status.Orphans, o)
		}
	}
	onToken := map[secret.Fingerprint]int{}
	for _, e := range report.Entries {
		onToken[e.Token]++
	}
	status.Ready = report.Complete
	for _, k := range s.allKeepers() {
		state := k.State()
		status.Ready = status.Ready && state.Ready
		add := func(token secret.Token, source, name string, dead bool, expires, rotates time.Time) {
			if dead {
				name = "dead"
			}
			if fingerprint := token.Fingerprint(); fingerprint != "" {
				status.Tokens = append(status.Tokens, TokenStatus{k.role, source, fingerprint, name, expires, rotates, onToken[fingerprint]})
			}
		}
		add(state.Current, state.Source, "current", state.Dead, state.Expires, state.Rotates)
		for _, old := range state.Retiring {
			add(old.Token, old.Source, "retiring", old.Dead, old.Expires, time.Time{})
		}
		for _, problem := range state.Problems {
			if problem := reconcile.Problem(problem); !slices.Contains(status.Problems, problem) { // both may share a Vault login
				status.Problems = append(status.Problems, problem)
			}
		}
	}
	for _, problem := range d.store.Revived() {
		status.Problems = append(status.Problems, reconcile.Problem(problem))
	}
	status.Problems = append(status.Problems, posted.stalled(time.Now())...)
	status.Problems = append(status.Problems, report.Problems...)
	if problem := d.reloaded.Load(); problem != nil {
		status.Problems = append(status.Problems, *problem)
	}
	status.Problems = append(status.Problems, d.gatewayProblems()...)
	return status
}

// allKeepers is empty while the session is starting.
func (s *session) allKeepers() []keeper {
	if keepers := s.keepers.Load(); keepers != nil {
		return *keepers
	}
	return nil
}
