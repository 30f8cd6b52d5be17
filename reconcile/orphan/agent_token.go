package orphan

import (
	"time"

	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/problem"
)

// settledAfter is how long after an outage the agent may still be retrying deregistrations.
const settledAfter = 2 * time.Minute

// agentToken gathers the signs that the Consul agent's own token is dead or weak,
// since Consul does not show that token. From 1.15 the agent deregisters with it,
// so a deregistration that regkeep has to finish is such a sign.
type agentToken struct {
	reached bool      // the servers have answered once
	outage  time.Time // when they last failed to
	count   int
	example registry.Key
	last    time.Time
}

func (a *agentToken) serversFailed(now time.Time) {
	if a.reached {
		a.outage = now
	}
}

// serversAnswered forgets the signs if a later deregistration is complete. Had
// regkeep completed it, that would be the last sign.
func (a *agentToken) serversAnswered(lastCompleted time.Time) {
	a.reached = true
	if lastCompleted.After(a.last) {
		a.count = 0
	}
}

// finished notes a deregistration that regkeep has completed.
func (a *agentToken) finished(key registry.Key, now time.Time) {
	if now.Sub(a.outage) > settledAfter {
		a.count, a.example, a.last = a.count+1, key, now
	}
}

func (a *agentToken) problems(nodeName string) []problem.Problem {
	if a.count == 0 || time.Since(a.last) > problem.NoticeFor {
		return nil
	}
	return []problem.Problem{problem.New(problem.AgentToken,
		"the Consul agent left %s in the catalog when it was deregistered (%d in all), so the agent's own token is missing, dead or weak; "+
			"it needs %s and %s; unless regkeep keeps it (agent_slots), %s; "+
			"this ends with the next deregistration that the agent finishes, or in an hour",
		a.example, a.count, report.Rule("node", nodeName, "write"), report.Rule("service_prefix", "", "read"),
		consul.HowToSetToken(consul.SlotAgent))}
}
