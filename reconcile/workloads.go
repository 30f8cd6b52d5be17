package reconcile

import (
	"context"

	"regkeep/reconcile/internal/extension"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// followWorkloads has the tokens that a plan waits for watched until they expire.
func (r *Reconciler) followWorkloads(awaited []plan.Workload) {
	for _, w := range awaited {
		r.prober.Hurry()
		service := intent.WorkloadService{ID: w.Service.ID, Name: w.Service.Name, Role: w.Role}
		r.extensions.Follow(w.Service.Token, r.prober.Status(w.Service.Token), service, r.registered())
	}
}

// decideExtensions comes first in a step, since it has a few seconds only.
func (r *Reconciler) decideExtensions(ctx context.Context) {
	if extended := r.extensions.Decide(ctx, r.registered()); len(extended) > 0 {
		r.facts.Policy.Extended = r.extensions.Extended(r.registered())
		r.units.replanOn(extended)
	}
}

func (r *Reconciler) registered() extension.Agent {
	return extension.Agent{Self: r.facts.Self, Files: func(serviceID string) []*registry.Entry {
		return r.units.cache.Unit(node.UnitOfService(serviceID)).Files
	}}
}

// ProxyUses lists the rights that a proxy or gateway would use of the token that registers it.
func ProxyUses(proxy registry.Proxy, self consul.Self) []consul.Right {
	return tokenhealth.UsesOf(&registry.Entry{Key: registry.Key{Kind: registry.KindService}, Proxy: proxy}, self)
}

// reviewExtensions needs a cache that has the whole node.
func (r *Reconciler) reviewExtensions() {
	foreignToken := func(key registry.Key) secret.Fingerprint {
		if file := r.units.cache.File(key); file != nil && !r.facts.Policy.Holds(file.Token.Fingerprint()) {
			return file.Token.Fingerprint()
		}
		return ""
	}
	r.extensions.Review(extension.Node{
		Agent: r.registered(), Knows: r.units.cache.Knows, ForeignToken: foreignToken, Nomad: r.observer.KnownAllocations(),
	})
	r.facts.Policy.Extended = r.extensions.Extended(r.registered())
}
