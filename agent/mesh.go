package agent

import (
	"context"
	"sync"

	"regkeep/agent/config"
	"regkeep/agent/gateway"
	"regkeep/agent/internal/workloads"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

// mesh implements gateway.Mesh.
type mesh struct {
	extender

	mu sync.Mutex
	// ports are what the agent last said. They are kept while it cannot be read.
	ports   consul.XDSPorts
	server  config.Server
	backend *gateway.Backend
}

// xdsServer returns the agent's xDS port. Its Addr is empty while that is not known.
func (m *mesh) xdsServer() config.Server {
	self, settings := m.reports.read().Self, m.settings()
	m.mu.Lock()
	defer m.mu.Unlock()
	if self.Node != "" {
		m.ports = self.XDS
	}
	return settings.XDSServer(m.ports)
}

func (m *mesh) Backend() *gateway.Backend {
	server := m.xdsServer()
	m.mu.Lock()
	defer m.mu.Unlock()
	if server == m.server {
		return m.backend
	}
	if m.backend != nil {
		m.backend.CloseIdle()
	}
	m.server, m.backend = server, nil
	if backend, err := m.gatewayBackend(server); err == nil { // an empty address is the only bad one
		m.backend = &backend
	}
	return m.backend
}

func (m *mesh) Namespace() string { return m.settings().Consul.Namespace }

func (m *mesh) RegisteredWith(proxyID string) secret.Token {
	mirror, key := m.dataDir.mirror(), registry.ServiceKey(proxyID)
	if mirror == nil {
		return secret.Token{}
	}
	contents, _ := mirror.ReadSome(datadir.Selection{Entries: []registry.Key{key}}) // the controller reports a failure
	if stored := contents.Entries[key]; stored != nil {
		return stored.Token
	}
	return secret.Token{}
}

func (m *mesh) ExtendProxy(ctx context.Context, token secret.Token, proxyID string, afresh bool) gateway.Tokens {
	return m.lend(token, func(node workloads.Node) (string, error) { return node.RoleForProxy(ctx, token, proxyID, afresh) })
}

func (m *mesh) ExtendCheck(token secret.Token, service string) gateway.Tokens {
	return m.lend(token, func(node workloads.Node) (string, error) { return node.RoleForCheck(token, service) })
}
