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
	var step reconcile.Report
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
		if (blind || step.Err != nil) && s.dataDir.search(ctx, s.consul, in.Cleanup) {
			return nil
		}
		drifted := firstDrift(step)
		s.turn.Lock()
		step = r.Step(ctx, in)
		s.turn.Unlock()
		drifts := firstDrift(step)
		servers.stepEnds(drifts != "" && drifts != drifted)
		step.Problems = servers.explain(ctx, s.consul, step.Problems)
		if ctx.Err() != nil {
			return nil
		}
		if strict && errors.Is(step.Err, datadir.ErrForeign) {
			return badSetup("-consul-data-dir: %w", step.Err)
		}
		strict = strict && !step.Observed
		s.recordLeaseOwner(step.Self)
		agentSlots.Note(step)
		for _, token := range agentSlots.Left(states.HasLease) {
			step.OnToken[token]++
		}
		if blind { // any entry may be on them
			for _, token := range states.RetiringLeases() {
				step.OnToken[token]++
			}
		}
		states.Release(step)
		s.prune(step, states)
		s.metrics.Count(step)
		s.publish(step)
		due.Reset(time.Until(step.Next))
	}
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

func (s *session) prune(step reconcile.Report, states tokenset.States) {
	if !step.Observed || time.Now().Before(s.nextPruning) {
		return
	}
	s.nextPruning = time.Now().Add(10 * time.Minute)
	s.log.ForgetAccessors(func(token secret.Fingerprint) bool { return step.OnToken[token] > 0 || states.Has(token) })
	s.log.ForgetDeleted()
}

// publish makes a report the latest, and logs the problems that have begun or ended.
func (s *session) publish(step reconcile.Report) {
	s.reports.write(step)
	s.health.Check()
}

// requestSync asks for a full sync. A report whose SyncRequest is at least the result comes
// after one, made with tokens no older than the present ones.
func (s *session) requestSync() uint64 {
	defer s.wake.Notify()
	return s.syncRequests.Add(1)
}
