package reconcile

import (
	"fmt"
	"time"

	"regkeep/registry"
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

// observe forgets the signs when the agent has since removed a row by itself. Had
// regkeep removed it, that would be the last sign.
func (a *agentToken) observe(s *snapshot) {
	if s.catalog == nil {
		if a.reached {
			a.outage = s.now
		}
		return
	}
	a.reached = true
	for key, at := range s.departures {
		if at.After(a.last) && !s.catalog.Has(key) {
			a.count = 0
		}
	}
}

// removed notes an orphan that regkeep has deleted.
func (a *agentToken) removed(s *snapshot, o *Orphan) {
	if o.Kind == CatalogOnly && s.local.departed[o.key.Folded()] && !s.self.KeepsTombstones() && s.now.Sub(a.outage) > settledAfter {
		a.count, a.example, a.last = a.count+1, o.key, time.Now()
	}
}

func (a *agentToken) problems(s *snapshot) []Problem {
	if a.count == 0 || s.now.Sub(a.last) > noticeFor {
		return nil
	}
	return []Problem{{codeAgentToken, fmt.Sprintf("the Consul agent left %s in the catalog when it was deregistered (%d in all), so the agent's own token is missing, dead or weak; "+
		"give it one with %s and %s: consul acl set-agent-token agent TOKEN; this ends with the next deregistration that the agent finishes, or in an hour",
		a.example, a.count, rule("node", s.node, "write"), rule("service_prefix", "", "read"))}}
}
