package reconcile

import (
	"context"

	"regkeep/reconcile/internal/node"
	"regkeep/registry/consul"
)

// findWriters learns which token may write each of a unit's rows that is, or was, wrong.
// If the agent does not say, the write is tried, and its failure is reported.
func (r *Reconciler) findWriters(ctx context.Context, unit *node.Unit) {
	for key, row := range unit.Rows {
		difference, differs := unit.Differences[key]
		lasts := differs && unit.ReadAt.After(difference.Since)
		if row.ServiceName == "" || !lasts && !row.Worsened() {
			continue
		}
		e, policy := unit.File(key), r.facts.Policy
		if e != nil && policy.Holds(e.Token.Fingerprint()) && policy.Successor(e.Token) != nil {
			continue // it is moved or repaired under its own name
		}
		wanted := []consul.Right{consul.WriteOn(row.ServiceName)}
		for _, writer := range r.facts.Writers(row.ServiceName) {
			_, err := r.facts.Rights.Ask(ctx, r.Consul, writer.Role, writer.Token, wanted)
			if err != nil {
				return
			}
			if r.facts.MayWrite(writer, row.ServiceName) {
				break
			}
		}
	}
}
