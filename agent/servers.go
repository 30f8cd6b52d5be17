package agent

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"

	"regkeep/tokens/problem"
	"regkeep/tokens/wait"
)

const (
	// slowStep is how long a step may take before the servers are suspected.
	slowStep = 2 * time.Second
	// electionTime is how long they may be without a leader before that is a problem.
	electionTime = 4 * time.Second
	// explainEvery paces the questions that an agent's errors cause.
	explainEvery = 5 * time.Second
)

// outageFinder returns why the servers can take no write, or nil.
type outageFinder interface {
	ServerOutage(context.Context) error
}

// serverWatch finds out that the Consul servers can take no write. The loop cannot: servers
// without a leader go on answering its stale reads, and an agent that cannot publish a change
// keeps the loop's requests waiting for a minute or more.
//
// It asks only when a step is slow or finds new drift, so at rest it sends nothing.
type serverWatch struct {
	outage atomic.Pointer[problem.Problem]

	// These belong to the loop's goroutine.
	suspected   wait.Signal
	slow        *time.Ticker
	explained   time.Time
	explanation error
}

// watch runs until stop is called, or ctx ends.
func (w *serverWatch) watch(ctx context.Context, servers outageFinder) (stop func()) {
	suspected := wait.NewSignal()
	slow := time.NewTicker(slowStep)
	slow.Stop()
	w.suspected, w.slow = suspected, slow
	if w.outage.Load() != nil {
		suspected.Notify() // it began under an earlier client
	}
	return inBackground(ctx, func(ctx context.Context) {
		for {
			select {
			case <-ctx.Done():
				return
			case <-suspected:
			case <-slow.C:
			}
			w.follow(ctx, servers)
			wait.Sleep(ctx, slowStep)
		}
	})
}

func (w *serverWatch) stepBegins() { w.slow.Reset(slowStep) }

func (w *serverWatch) stepEnds(newDrift bool) {
	w.slow.Stop()
	if newDrift {
		w.suspected.Notify()
	}
}

// follow asks until the servers have a leader. Every node does so at once, so the gaps grow.
func (w *serverWatch) follow(ctx context.Context, servers outageFinder) {
	gaps := backoff.NewExponentialBackOff(backoff.WithInitialInterval(time.Second),
		backoff.WithMaxInterval(10*time.Second), backoff.WithMaxElapsedTime(0))
	for began := time.Now(); ; {
		err := servers.ServerOutage(ctx)
		if ctx.Err() != nil {
			return
		}
		if err == nil {
			w.outage.Store(nil)
			return
		}
		gap := electionTime - time.Since(began)
		if gap <= 0 {
			w.outage.Store(new(outageProblem(err)))
			gap = gaps.NextBackOff()
		}
		wait.Sleep(ctx, gap)
	}
}

func outageProblem(err error) problem.Problem {
	return problem.Problem{Code: problem.ConsulServers, Message: err.Error() +
		"; no change on this node reaches the catalog until they are back: see consul operator raft list-peers -stale"}
}

func blamesAgent(p problem.Problem) bool { return p.Code == problem.ConsulAgent }

// addTo puts an outage in place of the problems that are only its effects.
func (w *serverWatch) addTo(problems []problem.Problem) []problem.Problem {
	if outage := w.outage.Load(); outage != nil {
		return replaceEffects(problems, *outage)
	}
	return problems
}

// explain keeps the agent from being blamed for what its servers cause.
func (w *serverWatch) explain(ctx context.Context, servers outageFinder, problems []problem.Problem) []problem.Problem {
	if !slices.ContainsFunc(problems, blamesAgent) {
		return problems
	}
	if time.Since(w.explained) >= explainEvery {
		w.explanation, w.explained = servers.ServerOutage(ctx), time.Now()
	}
	if w.explanation == nil {
		return problems
	}
	return replaceEffects(problems, outageProblem(w.explanation))
}

func replaceEffects(problems []problem.Problem, outage problem.Problem) []problem.Problem {
	effect := func(p problem.Problem) bool { return blamesAgent(p) || p.Code == problem.ConsulServers }
	return append([]problem.Problem{outage}, slices.DeleteFunc(slices.Clone(problems), effect)...)
}
