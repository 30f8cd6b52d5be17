package agent

import (
	"time"

	"regkeep/agent/internal/health"
	"regkeep/reconcile"
)

// newHealth names every source of problems, in the order in which status shows them.
func (d *daemon) newHealth() *health.Set {
	always := func(read func() []reconcile.Problem) health.Source {
		return health.Source{Read: func() ([]reconcile.Problem, bool) { return read(), true }}
	}
	return health.New(d.logger,
		health.Source{Read: d.tokenProblems},
		always(d.slotProblems),
		always(func() []reconcile.Problem { return d.session.Load().dataDir.problems() }),
		always(d.store.Revived),
		always(func() []reconcile.Problem { return d.lastReport().stalled(time.Now()) }),
		health.Source{Read: d.nodeProblems},
		health.Source{Read: d.entryProblems, LogOnly: true},
		always(d.stateProblems),
		always(d.settingsProblems),
		always(d.setUpProblems),
		always(d.gatewayProblems),
		always(d.fleetProblems),
	)
}

func (d *daemon) lastReport() lastReport { return d.session.Load().reports.read() }

func (d *daemon) tokenProblems() ([]reconcile.Problem, bool) {
	keepers := d.session.Load().keepers.Load()
	return keepers.Problems(), keepers != nil
}

func (d *daemon) slotProblems() []reconcile.Problem {
	if agentSlots := d.session.Load().slots.Load(); agentSlots != nil {
		return agentSlots.Problems()
	}
	return nil
}

func (d *daemon) nodeProblems() ([]reconcile.Problem, bool) {
	last := d.lastReport()
	return d.session.Load().reports.servers.addTo(last.Problems), last.Observed
}

// entryProblems names the first entry that drifts, and the first that is stranded.
func (d *daemon) entryProblems() (problems []reconcile.Problem, complete bool) {
	last := d.lastReport()
	for _, e := range last.Examples {
		problems = append(problems, reconcile.Problem{Code: string(e.State), Message: e.String() + ": " + e.Detail, Role: e.Role})
	}
	return problems, last.Observed
}

func (d *daemon) settingsProblems() (problems []reconcile.Problem) {
	for _, problem := range []*reconcile.Problem{d.reloaded.Load(), d.httpClosed.Load()} {
		if problem != nil {
			problems = append(problems, *problem)
		}
	}
	return problems
}
