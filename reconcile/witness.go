package reconcile

import (
	"context"
	"time"

	"regkeep/reconcile/internal/plan"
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
