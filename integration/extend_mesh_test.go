package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
	"regkeep/integration/envoy"
)

// meshedWorkloads are instances of the service api with a sidecar each. They share the minute of
// TestExpiredWorkloadTokensAreExtendedOnThreeConditions.
type meshedWorkloads struct {
	*serviceNode
	xdsGateway                     string
	own, neighbour, revoked, ended workload
}

func (n *serviceNode) startMeshedWorkloads(xdsGateway, running, ending string) meshedWorkloads {
	n.t.Helper()
	start := func(allocation, port string) workload {
		w := workload{"_nomad-task-" + allocation + "-app-api-" + port, n.MintForService("api", time.Minute)}
		n.Agent.Register(w.token, withSidecar(w.id, "api", "db"))
		return w
	}
	return meshedWorkloads{n, xdsGateway, start(running, "own"), start(running, "neighbour"), start(running, "revoked"), start(ending, "ended")}
}

// start runs the proxy of a workload with a token.
func (m meshedWorkloads) start(t *testing.T, token cluster.Token, w workload) *envoy.Proxy {
	t.Helper()
	b := bootstrapEnvoy(t, m.Cluster, "-http-addr", m.Agent.URL, "-grpc-addr", m.xdsGateway, "-sidecar-for", w.id)
	b.Token = token.Secret
	return envoy.Start(t, b)
}

func (m meshedWorkloads) wantOnlyOwnStreams(t *testing.T) {
	p := m.start(t, m.own.token, m.own)
	waitConfigured(t, p)
	wantNoStream(t, m.start(t, m.own.token, m.neighbour), "ACL not found")
	wantNoStream(t, m.start(t, m.revoked.token, m.revoked), "ACL not found")
	if p.Delta {
		return
	}
	for destination, want := range map[string]string{"api": "Denied", "db": "ACL not found"} {
		if err := p.Check(t.Context(), m.own.token.Secret, trustDomain(m.Cluster), "stranger", destination); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("a check for %s got %v", destination, err)
		}
	}
}
