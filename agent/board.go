package agent

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"regkeep/reconcile"
)

// remindEvery is how often a problem that lasts is logged again.
const remindEvery = 15 * time.Minute

// posting is the latest report.
type posting struct {
	report   reconcile.Report
	began    time.Time // of the pass
	ended    time.Time
	lastGood time.Time // the end of the last pass that read agent and catalog
	// next is closed when there is a later posting.
	next chan struct{}
}

// board hands the loop's reports to other goroutines.
type board struct {
	mu      sync.Mutex
	posting posting
	logged  map[string]time.Time // when each present problem was last logged, by code
}

func (b *board) read() posting {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.posting.next == nil {
		b.posting.next = make(chan struct{})
	}
	return b.posting
}

// publish posts a report. It logs a problem when it starts, then rarely, and when
// it ends.
func (s *session) publish(report reconcile.Report, began time.Time) {
	b := &s.board
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.posting.next != nil {
		close(b.posting.next)
	}
	b.posting = posting{report: report, began: began, ended: time.Now(), lastGood: b.posting.lastGood}
	if report.Complete {
		b.posting.lastGood = time.Now()
	}

	present := map[string]time.Time{}
	for _, problem := range slices.Concat(report.Problems, entryProblems(report.Entries)) {
		if _, done := present[problem.Code]; done {
			continue
		}
		if present[problem.Code] = b.logged[problem.Code]; time.Since(present[problem.Code]) >= remindEvery {
			present[problem.Code] = time.Now()
			s.logger.Warn("problem", "code", problem.Code, "detail", problem.Message)
		}
	}
	if !report.Observed { // nothing is known of the others
		for code, at := range b.logged {
			if _, ok := present[code]; !ok {
				present[code] = at
			}
		}
	}
	for code := range b.logged {
		if _, still := present[code]; !still {
			s.logger.Info("problem resolved", "code", code)
		}
	}
	b.logged = present
}

// stalledAfter is well above the longest gap between passes, and above the time
// that one takes while the servers answer.
const stalledAfter = time.Minute

// stalled reports a loop whose last report is too old to stand for the present.
func (p posting) stalled(now time.Time) []reconcile.Problem {
	if p.ended.IsZero() || now.Sub(p.ended) < stalledAfter {
		return nil
	}
	return []reconcile.Problem{{Code: "stalled", Message: fmt.Sprintf(
		"no pass has ended for %s, so the rest of this status is out of date; check that the Consul agent and the state disk answer, then restart regkeep",
		now.Sub(p.ended).Round(time.Second))}}
}

// entryProblems names the first stranded entry, and the first that drifts.
func entryProblems(entries []reconcile.EntryStatus) []reconcile.Problem {
	var problems []reconcile.Problem
	for _, state := range []reconcile.State{reconcile.StateStranded, reconcile.StateDrift} {
		if i := slices.IndexFunc(entries, func(e reconcile.EntryStatus) bool { return e.State == state }); i >= 0 {
			problems = append(problems, reconcile.Problem{Code: string(state), Message: entries[i].String() + ": " + entries[i].Detail})
		}
	}
	return problems
}
