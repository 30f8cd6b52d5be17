package agent

import (
	"time"

	"regkeep/agent/internal/health"
	"regkeep/tokens/problem"
)

// newHealth names every source of problems, in the order in which status shows them.
func (d *daemon) newHealth() *health.Set {
	always := func(read func() []problem.Problem) health.Source {
		return health.Source{Read: func() ([]problem.Problem, bool) { return read(), true }}
	}
	return health.New(d.logger,
		health.Source{Read: d.tokenProblems},
		always(func() []problem.Problem { return d.slots().Problems() }),
		always(d.dataDir.problems),
		always(d.store.Revived),
		always(func() []problem.Problem { return d.reports.read().stalled(time.Now()) }),
		health.Source{Read: d.nodeProblems},
		health.Source{Read: d.entryProblems, LogOnly: true},
		always(d.stateProblems),
		always(d.settingsProblems),
		always(d.setUpProblems),
		always(d.gatewayProblems),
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
		problems = append(problems, problem.Problem{Code: problem.Code(e.State), Message: e.String() + ": " + e.Detail, Role: e.Role})
	}
	return problems, last.Observed
}

func (d *daemon) settingsProblems() (problems []problem.Problem) {
	for _, problem := range []*problem.Problem{d.refused.Load(), d.httpClosed.Load()} {
		if problem != nil {
			problems = append(problems, *problem)
		}
	}
	return problems
}
