package integration

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// BenchmarkGateway compares calls through the gateway with direct ones and with
// ones through a bare proxy, first when it is idle and then while it holds 150
// blocking queries.
func BenchmarkGateway(b *testing.B) {
	c := cluster.Start(b, cluster.Options{})
	token, g := c.Mint(gatewayPolicy(c.Agent.Node)), newGate(b, c.Sandbox)
	d := c.Agent.NewDaemon(append(g.flags(), "-token-file", c.WriteFile("token", token.Secret))...)
	d.ConsulAddr = c.Agent.URL
	d.Start()
	d.WaitReady()
	g.must(http.MethodPut, "/v1/kv/watched", "before")

	consul := strings.TrimPrefix(c.Agent.URL, "http://")
	direct := &timedRoute{gate: g, address: consul, token: token.Secret}
	bare := &timedRoute{gate: g, address: c.StartBareProxy(consul), token: token.Secret}
	cluster.Eventually(b, "the bare proxy answers", func() error {
		if reply := g.askAt(bare.address, "", http.MethodGet, "/v1/status/leader", ""); reply.status != http.StatusOK {
			return fmt.Errorf("got %v", reply)
		}
		return nil
	})
	gateway := &timedRoute{gate: g, address: g.address, token: g.key}
	// The routes take turns, so that they meet the same noise. Their order varies,
	// since a call also meets the work that the one before it left.
	routes, order := []*timedRoute{direct, bare, gateway}, rand.New(rand.NewPCG(1, 1))
	inTurns := func(turns int, call func(*timedRoute)) {
		for range turns {
			for _, i := range order.Perm(len(routes)) {
				call(routes[i])
			}
		}
	}
	report := func(name string) {
		base := direct.takeMedian()
		b.ReportMetric(base, name+"-direct-ms")
		b.ReportMetric(bare.takeMedian()-base, name+"-bare-added-ms")
		b.ReportMetric(gateway.takeMedian()-base, name+"-added-ms")
	}
	read := func(r *timedRoute) { r.call(http.MethodGet, "/v1/agent/services", "") }

	for b.Loop() {
		inTurns(2000, read)
		report("read")
		watchers := g.watchKey("watched", 150)
		inTurns(2000, read)
		report("held-read")
		// In batches, since a registration takes longer the more services there are.
		for batch := range 20 {
			var ids []string
			inTurns(100, func(r *timedRoute) {
				id := fmt.Sprint("web-", batch, "-", len(ids))
				ids = append(ids, id)
				r.call(http.MethodPut, "/v1/agent/service/register", fmt.Sprintf(`{"Name": "web", "ID": %q}`, id))
			})
			c.Agent.WaitServices(ids...)
			for _, id := range ids {
				c.Agent.Deregister(id)
			}
			c.Agent.WaitServices()
		}
		report("held-register")
		b.ReportMetric(float64(g.metric("blocking_queries")), "held-queries")

		value := cluster.UUID()
		g.must(http.MethodPut, "/v1/kv/watched", value)
		for _, reply := range watchers() {
			if reply.body != value {
				b.Fatalf("a blocking query got %v", reply)
			}
		}
	}
	b.ReportMetric(0, "ns/op")
}

// timedRoute is one way to Consul, with the times that calls took on it.
type timedRoute struct {
	gate           *gate
	address, token string
	took           []time.Duration
}

func (r *timedRoute) call(method, path, body string) {
	began := time.Now()
	reply := r.gate.askAt(r.address, r.token, method, path, body)
	r.took = append(r.took, time.Since(began))
	if reply.status != http.StatusOK {
		r.gate.t.Fatalf("%s %s at %s: %v", method, path, r.address, reply)
	}
}

// takeMedian returns the median in milliseconds, and starts a new count.
func (r *timedRoute) takeMedian() float64 {
	median := medianSeconds(r.took) * 1000
	r.took = nil
	return median
}
