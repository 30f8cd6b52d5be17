package plan

import (
	"regkeep/reconcile/scope"
	"regkeep/registry"
)

// A block with extend_workloads adopts a service only once its token has been extended,
// in the last seconds of that token's life. Moved any earlier, the service would outlive
// a revocation of its token.

// Workload is a service whose token is to be watched until it expires.
type Workload struct {
	Service *registry.Entry
	Role    string // of the token that would stand in
}

// awaitExtension is for a unit that is withheld. Its token is obtained ahead of time, so
// that a missing role is reported while it can still be added.
func (p *unitPlanner) awaitExtension(u *registry.Unit, assignment scope.Assignment) {
	if u.Head.Token.IsZero() {
		return
	}
	p.decision.Workloads = append(p.decision.Workloads, Workload{u.Head, assignment.Role})
	if !p.Status(u.Head.Token).Dead && p.tokenEnding(u.Head) {
		p.want(assignment.Role)
	}
	for _, e := range u.Entries() {
		p.withheld[e.Key] = true
	}
}

// extended reports whether the gateway swaps an entry's token.
func (p *unitPlanner) extended(e *registry.Entry) bool {
	return len(p.Policy.Extended[e.Token.Fingerprint()]) > 0
}
