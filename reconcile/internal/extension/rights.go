package extension

import (
	"slices"

	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// maxWanted bounds the questions about one token, whose owner can name any number of upstreams.
const maxWanted = 1024

// Agent is what the agent has registered.
type Agent struct {
	Self consul.Self
	// Files returns the stored entries of a service's unit.
	Files func(serviceID string) []*registry.Entry
}

// uses lists the rights that a service, its sidecar and their checks use, as far as counts is true of them.
func (a Agent) uses(s intent.WorkloadService, counts func(*registry.Entry) bool) []consul.Right {
	uses := []consul.Right{consul.WriteOn(s.Name)}
	for _, e := range a.Files(s.ID) {
		belongs := e.Owner() == s.ID || e.Owner() == registry.SidecarID(s.ID)
		if !belongs || !counts(e) {
			continue
		}
		if e.Kind == registry.KindService {
			uses = append(uses, consul.WriteOn(e.Name), consul.WriteOn(e.OwnerName()))
		}
		uses = append(uses, tokenhealth.UsesOf(e, a.Self)...)
	}
	return uses
}

// mayMove returns nil if what is on the token gains nothing on the token that stands in.
func (a Agent) mayMove(token secret.Fingerprint, w intent.Workload, s intent.WorkloadService) error {
	return w.MayUse(s, a.uses(s, func(e *registry.Entry) bool { return e.Token.Fingerprint() == token }))
}

// wanted lists all that an extension may later do for a service: what is registered now, and a sidecar.
func (a Agent) wanted(s intent.WorkloadService) []consul.Right {
	sidecar := &registry.Entry{
		Key: registry.ServiceKey(registry.SidecarID(s.ID)), Proxy: registry.Proxy{Kind: "connect-proxy", Unlisted: true},
	}
	return slices.Concat([]consul.Right{consul.WriteOn(registry.SidecarID(s.Name))}, tokenhealth.UsesOf(sidecar, a.Self),
		a.uses(s, func(*registry.Entry) bool { return true }))
}

// keepRegistered fills in the rights of a token that was never asked about, and cannot be any more.
// Its services keep what they have registered, so that an upgrade harms none, and get nothing new.
func (a Agent) keepRegistered(w intent.Workload, counts func(*registry.Entry) bool) intent.Workload {
	for _, s := range w.Services {
		w.Had = union(w.Had, a.uses(s, counts))
	}
	w.Wanted = w.Had
	return w
}

// union returns a new list, of at most maxWanted rights.
func union(list, more []consul.Right) []consul.Right {
	list = slices.Clone(list)
	for _, right := range more {
		if len(list) < maxWanted && !slices.Contains(list, right) {
			list = append(list, right)
		}
	}
	return list
}
