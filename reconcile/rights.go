package reconcile

import (
	"context"
	"errors"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/plan"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// askOwnersRights learns what the tokens of others may read, for the units that are about to be
// planned. It asks for those out of scope too, since a rule may adopt them after their token has died.
func (r *Reconciler) askOwnersRights(ctx context.Context) {
	questions := plan.Questions{}
	for unit := range r.units.unplanned {
		questions.AddUnit(time.Now(), &r.facts, r.units.cache.Unit(unit))
	}
	if err := r.witness.Ask(ctx, questions); err != nil {
		r.units.rightsErr = err
		r.pace.syncAt(time.Now().Add(retryEvery))
	}
}

// forgetOwnersRights needs a cache that has the whole node.
func (r *Reconciler) forgetOwnersRights() {
	inUse := map[secret.Fingerprint]bool{}
	for _, use := range r.units.cache.Tokens() {
		inUse[use.Fingerprint] = true
	}
	r.witness.Forget(inUse)
}

// askRights learns whether the tokens have what proxies and aliases read with.
func (r *Reconciler) askRights(ctx context.Context, needs plan.Needs) {
	for role, wanted := range needs {
		current := r.facts.Policy.Token(role)
		if current == nil {
			continue
		}
		gained, err := r.facts.Rights.Ask(ctx, r.Consul, role, *current, wanted)
		if errors.Is(err, secret.ErrDead) {
			r.out.Dead = append(r.out.Dead, *current)
		}
		if err != nil {
			r.units.rightsErr = err
			r.pace.syncAt(time.Now().Add(retryEvery))
		}
		if gained {
			r.pace.syncSoon()
		}
	}
}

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
