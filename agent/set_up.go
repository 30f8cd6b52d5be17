package agent

import (
	"regkeep/reconcile/report"
	"regkeep/tokens/problem"
)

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
