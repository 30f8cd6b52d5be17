package agent

import (
	"sync/atomic"
	"time"

	"regkeep/agent/internal/health"
	"regkeep/reconcile/report"
	"regkeep/tokens/problem"
)

// newHealth names every source of problems, in the order in which status shows them.
func (d *daemon) newHealth() *health.Set {
	always := func(read func() []problem.Problem) health.Source {
		return health.Source{Read: func() ([]problem.Problem, bool) { return read(), true }}
	}
	ifSet := func(latest *atomic.Pointer[problem.Problem]) health.Source {
		return always(func() []problem.Problem {
			if p := latest.Load(); p != nil {
				return []problem.Problem{*p}
			}
			return nil
		})
	}
	return health.New(d.logger,
		health.Source{Read: d.tokenProblems, Has: d.keepers.HasProblem},
		always(func() []problem.Problem { return d.slots().Problems() }),
		ifSet(&d.dataDir.trouble),
		always(d.store.Revived),
		always(func() []problem.Problem { return d.reports.read().stalled(time.Now()) }),
		health.Source{Read: d.nodeProblems},
		health.Source{Read: d.entryProblems, LogOnly: true},
		always(d.stateProblems),
		ifSet(&d.refused),
		ifSet(&d.httpClosed),
		always(d.setUpProblems),
		always(d.gatewayProblems),
		always(d.proxyProblems),
		always(d.fleetProblems),
	)
}

func (d *daemon) tokenProblems() ([]problem.Problem, bool) {
	keepers := d.keepers.Now()
	return keepers.Problems(), keepers.Started()
}

func (d *daemon) nodeProblems() ([]problem.Problem, bool) {
	last := d.reports.read()
	return d.servers.addTo(last.Problems), last.Observed
}

// entryProblems names the first entry that drifts, and the first that is stranded.
func (d *daemon) entryProblems() (problems []problem.Problem, complete bool) {
	last := d.reports.read()
	for _, e := range last.Examples {
		message := e.String() + ": " + e.Detail
		problems = append(problems, problem.Problem{Code: problem.Code(e.State), Message: message, Role: e.Role})
	}
	return problems, last.Observed
}

// setUpProblems reports what in Consul's own set-up will stop regkeep's work, before that work is due.
func (d *daemon) setUpProblems() (problems []problem.Problem) {
	if err := d.reports.read().Self.CheckEndpoints(d.settings().EndpointUses()...); err != nil {
		problems = append(problems, report.AgentDown(err))
	}
	if trouble := d.consul().ReplicationTrouble(); trouble != "" {
		problems = append(problems, problem.Problem{Code: problem.ConsulServers, Message: trouble})
	}
	return problems
}
