package agent

import (
	"context"
	"sync"
	"time"

	"regkeep/reconcile"
	"regkeep/tokens/problem"
)

// lastReport is the controller's latest report.
type lastReport struct {
	reconcile.Report
	at time.Time
	// replaced is closed when there is a later one.
	replaced chan struct{}
}

// reportStore hands the loop's reports to other goroutines.
type reportStore struct {
	mu   sync.Mutex
	last lastReport
}

func (s *reportStore) read() lastReport {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.last.replaced == nil {
		s.last.replaced = make(chan struct{})
	}
	return s.last
}

func (s *reportStore) write(step reconcile.Report) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.last.replaced != nil {
		close(s.last.replaced)
	}
	s.last = lastReport{Report: step, at: time.Now()}
}

// await returns the first report that matches, or false if ctx ends first.
// Keepers cause a step, and so a report, whenever their state changes.
func (s *reportStore) await(ctx context.Context, matches func(reconcile.Report) bool) (reconcile.Report, bool) {
	for {
		last := s.read()
		if matches(last.Report) {
			return last.Report, true
		}
		select {
		case <-last.replaced:
		case <-ctx.Done():
			return last.Report, false
		}
	}
}

// stalledAfter is well above the longest gap between steps, and above the time
// that one takes while the servers answer.
const stalledAfter = time.Minute

// stalled reports a loop whose last report is too old to stand for the present.
func (r lastReport) stalled(now time.Time) []problem.Problem {
	if r.at.IsZero() || now.Sub(r.at) < stalledAfter {
		return nil
	}
	return []problem.Problem{problem.New(problem.Stalled,
		"the daemon has made no step for %s, so the rest of this status is out of date; "+
			"check that the Consul agent and the state disk answer, then restart regkeep",
		now.Sub(r.at).Round(time.Second))}
}
