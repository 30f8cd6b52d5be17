package agent

import (
	"slices"

	"regkeep/agent/config"
	"regkeep/reconcile/report"
	"regkeep/registry/consul"
	"regkeep/tokens/problem"
)

// EndpointUses lists what the settings need of Consul's API, beyond what every node does.
func EndpointUses(settings *config.Settings) (uses []consul.Use) {
	if slices.ContainsFunc(settings.Tokens(), func(t config.Token) bool { return t.ConsulLoginMethod != "" }) {
		uses = append(uses, consul.ForLogins)
	}
	if len(settings.SlotNames()) > 0 {
		uses = append(uses, consul.ForSlots)
	}
	if settings.SlotNames()[consul.SlotDefault] != "" {
		uses = append(uses, consul.ForDefaultSlot)
	}
	if settings.FleetPrefix != "" {
		uses = append(uses, consul.ForFleet)
	}
	return uses
}

// setUpProblems reports what in Consul's own set-up will stop regkeep's work, before that work is due.
func (d *daemon) setUpProblems() (problems []problem.Problem) {
	s := d.session.Load()
	if err := s.reports.read().Self.CheckEndpoints(EndpointUses(s.settings)...); err != nil {
		problems = append(problems, report.AgentDown(err))
	}
	if trouble := s.consul.ReplicationTrouble(); trouble != "" {
		problems = append(problems, problem.Problem{Code: problem.ConsulServers, Message: trouble})
	}
	return problems
}
