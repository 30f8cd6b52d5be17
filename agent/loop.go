package agent

import (
	"context"
	"errors"
	"time"

	"regkeep/agent/internal/tokenset"
	"regkeep/reconcile"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

// loop runs the controller's steps until ctx ends, or another data directory has been found.
// With strict, a data directory that turns out to be another agent's at the start is an error.
func (s *session) loop(ctx context.Context, r *reconcile.Reconciler, declared declarations, strict bool) error {
	keepers, agentSlots := s.keepers.Load(), s.slots.Load()
	due := time.NewTimer(0)
	defer due.Stop()
	servers := &s.reports.servers
	defer servers.watch(ctx, s.consul)()
	var report reconcile.Report
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-due.C:
		case <-s.wake:
		}
		s.beat.Store(new(time.Now()))
		servers.stepBegins()
		// The request is read first: its caller may have rotated just before making it.
		request := s.syncRequests.Load()
		states := keepers.States()
		in := states.Input(declared.of)
		in.SyncRequest = request
		blind := r.Mirror == nil
		if (blind || report.Err != nil) && s.dataDir.search(ctx, s.consul, in.Cleanup) {
			return nil
		}
		drifted := firstDrift(report)
		s.turn.Lock()
		report = r.Step(ctx, in)
		s.turn.Unlock()
		drifts := firstDrift(report)
		servers.stepEnds(drifts != "" && drifts != drifted)
		report.Problems = servers.explain(ctx, s.consul, report.Problems)
		if ctx.Err() != nil {
			return nil
		}
		if strict && errors.Is(report.Err, datadir.ErrForeign) {
			return badSetup("-consul-data-dir: %w", report.Err)
		}
		strict = strict && !report.Observed
		s.recordLeaseOwner(report.Self)
		agentSlots.Note(report)
		for _, token := range agentSlots.Left(states.HasLease) {
			report.OnToken[token]++
		}
		if blind { // any entry may be on them
			for _, token := range states.RetiringLeases() {
				report.OnToken[token]++
			}
		}
		states.Release(report)
		s.prune(report, states)
		s.metrics.Count(report)
		s.publish(report)
		due.Reset(time.Until(report.Next))
	}
}

// firstDrift describes the first entry that drifts, or is "".
func firstDrift(report reconcile.Report) string {
	for _, e := range report.Examples {
		if e.Drift {
			return e.Detail
		}
	}
	return ""
}

func (s *session) prune(report reconcile.Report, states tokenset.States) {
	if !report.Observed || time.Now().Before(s.nextPruning) {
		return
	}
	s.nextPruning = time.Now().Add(10 * time.Minute)
	s.log.ForgetAccessors(func(token secret.Fingerprint) bool { return report.OnToken[token] > 0 || states.Has(token) })
	s.log.ForgetDeleted()
}

// publish makes a report the latest, and logs the problems that have begun or ended.
func (s *session) publish(report reconcile.Report) {
	s.reports.write(report)
	s.health.Check()
}

// requestSync asks for a full sync. A report whose SyncRequest is at least the result comes
// after one, made with tokens no older than the present ones.
func (s *session) requestSync() uint64 {
	defer s.wake.Notify()
	return s.syncRequests.Add(1)
}
