package agent

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"regkeep/reconcile"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// pollEvery is how often the local agent is asked for its failing checks.
	pollEvery = 750 * time.Millisecond
	// A burst of events is gathered for restFactor times as long as the last pass
	// took, within these bounds, so that a busy node costs a share of one core.
	restFactor = 3
	minRest    = 5 * time.Millisecond
	maxRest    = 200 * time.Millisecond
)

func (s *session) loop(ctx context.Context, r *reconcile.Reconciler, keepers []keeper, strict bool) error {
	for {
		select {
		case <-s.wake: // what rang before the pass is covered by it
		default:
		}
		began := time.Now()
		s.beat.Store(&began)
		states := make([]tokens.State, len(keepers))
		for i, k := range keepers {
			states[i] = k.State()
		}
		report := r.Pass(ctx, s.input(states[:len(s.sources)]))
		if ctx.Err() != nil {
			return nil
		}
		if strict && errors.Is(report.Err, datadir.ErrForeign) {
			return badSetup("-consul-data-dir: %w", report.Err)
		}
		strict = strict && !report.Observed
		if report.Self.Node != "" {
			_ = s.bindLeases(report.Self) // keepers report a file that cannot be written
		}
		for i, k := range keepers {
			release(k, states[i], report)
		}
		s.metrics.count(report)
		s.publish(report, began)

		rest := time.Now().Add(min(max(restFactor*time.Since(began), minRest), maxRest))
		due := time.NewTimer(time.Until(report.Next))
		select {
		case <-ctx.Done():
			return nil
		case <-due.C:
		case <-s.wake:
			// Only a new token is worth cutting the rest short.
			if keepers[0].State().Current == states[0].Current && !wait.Sleep(ctx, min(time.Until(rest), time.Until(report.Next))) {
				return nil
			}
		}
		due.Stop()
	}
}

func (s *session) input(states []tokens.State) reconcile.Input {
	registration := states[0]
	in := reconcile.Input{Declared: s.declared.Load()}
	if registration.Ready {
		in.Registration = &registration.Current
	}
	// A cleanup token that is out of order is reported; the other may still serve.
	if in.Cleanup = in.Registration; len(states) > 1 && states[1].Ready {
		in.Cleanup = &states[1].Current
	}
	in.Held = append(in.Held, registration.Current)
	for _, old := range registration.Retiring {
		in.Held = append(in.Held, old.Token)
	}
	return in
}

// release tells a keeper what a pass found out about the tokens that it had when
// the pass began. An old token is let go only when no entry is on it, and the
// catalog has confirmed the moves.
func release(k keeper, state tokens.State, report reconcile.Report) {
	if slices.Contains(report.Dead, state.Current) {
		k.Suspect()
	}
	// Checks that only wait for their probe can do without their token, since repairs
	// follow their health. They give way where the token has to go.
	update := func(fingerprint secret.Fingerprint, mustGo bool) {
		users := report.OnToken[fingerprint]
		if mustGo {
			users -= report.Waiting[fingerprint]
		}
		switch {
		case k.role == roleCleanup:
			k.SetInUse(fingerprint, false)
		case users > 0:
			k.SetInUse(fingerprint, true)
		case report.Complete && !report.Unconfirmed:
			k.SetInUse(fingerprint, false)
		}
	}
	for _, fingerprint := range state.CutOff {
		update(fingerprint, true)
	}
	for _, old := range state.Retiring {
		update(old.Token.Fingerprint(), old.NoOverlap || old.Released || state.Full)
	}
}

// pollHealth wakes the loop when a check changes status or the agent comes or
// goes. The agent has no blocking query for this, and polling it costs the
// servers nothing.
func (s *session) pollHealth(ctx context.Context) {
	var last map[string]consul.Status
	for wait.Sleep(ctx, pollEvery) {
		report := s.board.read().report
		if !report.Observed {
			continue // the loop is retrying by itself
		}
		failing, err := s.consul.NotPassing(ctx, report.Reader)
		if err != nil || last == nil || !maps.Equal(failing, last) {
			s.wake.ring()
		}
		last = failing
	}
}
