package control

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"regkeep/agent/internal/slots"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/registry/intent"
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
	// Unprotected counts the entries that regkeep would not move if their token were replaced.
	Unprotected int `json:"unprotected"`

	Tokens   []TokenStatus        `json:"tokens"`
	Slots    []slots.Held         `json:"slots"`
	Entries  []report.EntryStatus `json:"entries"`
	Proxies  []ProxyStatus        `json:"proxies"`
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

// NoStream is the Stream of a proxy that has none through the gateway.
const NoStream = "none"

// ProxyStatus describes one proxy or gateway of the mesh.
type ProxyStatus struct {
	ID     string `json:"id"`
	Stream string `json:"stream"` // key, extended, own or none
	// Token is the one that Consul sees on the stream.
	Token secret.Fingerprint `json:"token,omitempty"`
	Since time.Time          `json:"since,omitzero"`
	// AtRisk is set if its Envoy may have a token that regkeep replaces.
	AtRisk bool `json:"at_risk"`
}

// Troubled reports whether anything is wrong that an operator should look at.
func (s *Status) Troubled() bool {
	return len(s.Problems) > 0 || !s.Ready ||
		slices.ContainsFunc(s.Orphans, func(o *orphan.Orphan) bool { return o.Result != orphan.Waiting }) ||
		slices.ContainsFunc(s.Entries, s.NeedsLook)
}

// NeedsLook reports whether an entry is in a state that will not pass by itself.
func (s *Status) NeedsLook(e report.EntryStatus) bool {
	neverMoves := s.DryRun && e.State == report.StateMoving
	return e.State == report.StateStranded || e.State == report.StateDrift || neverMoves
}

// Status returns the daemon's status.
func (c Client) Status(ctx context.Context) (*Status, error) {
	return ask[*Status](ctx, c, routeStatus, nothing{}, 0)
}

// History returns the latest n events, from the file if no daemon is running.
func (c Client) History(ctx context.Context, n int) ([]intent.Event, error) {
	// A daemon that is starting opens the file before its socket.
	for end := time.Now().Add(answerWithin); ; {
		events, err := ask[[]intent.Event](ctx, c, routeHistory, n, 0)
		if !errors.Is(err, ErrNotRunning) {
			return events, err
		}
		events, err = intent.ReadHistory(c.StateDir, n)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return nil, fmt.Errorf("there is no intent log in %s; give the -state-dir or -config of the regkeep agent",
				c.StateDir)
		case !errors.Is(err, intent.ErrLocked):
			return events, err
		case time.Now().After(end):
			return nil, fmt.Errorf("%w, and does not answer on its socket; see its log", err)
		}
	}
}
