package workloads

import (
	"context"
	"errors"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

var errNotItsProxy = errors.New("the agent has no proxy of the token's service with that ID")

// RoleForProxy returns the role whose token stands in for token in the stream of a proxy. That is the
// service's sidecar, or the service itself if it is a gateway. With afresh, Nomad is asked too.
func (n Node) RoleForProxy(ctx context.Context, token secret.Token, proxyID string, afresh bool) (string, error) {
	w, service, err := n.extendedFor(token, func(s intent.WorkloadService) bool { return covers(s, proxyID, "") })
	if err != nil {
		return "", err
	}
	// Consul asks a stream for the right to write the service that its proxy stands for.
	proxy := n.stored(registry.ServiceKey(proxyID))
	if proxy == nil || proxy.Proxy.Kind == "" || proxy.OwnerName() != service.Name && proxy.ID != service.ID {
		return "", errNotItsProxy
	}
	if err := w.MayUse(service, []consul.Right{consul.WriteOn(proxy.OwnerName())}); err != nil || !afresh {
		return service.Role, err
	}
	_, self, err := n.Reader(ctx)
	if err != nil {
		return "", err
	}
	return service.Role, n.checkAllocation(ctx, self, nomad.AllocationOf(service.ID), false)
}

// RoleForCheck returns the role whose token stands in for token in a question about the intentions of a service.
func (n Node) RoleForCheck(token secret.Token, name string) (string, error) {
	w, service, err := n.extendedFor(token, func(s intent.WorkloadService) bool { return s.Name == name && !s.Ended })
	if err != nil {
		return "", err
	}
	return service.Role, w.MayUse(service, []consul.Right{consul.WriteOn(name)})
}
