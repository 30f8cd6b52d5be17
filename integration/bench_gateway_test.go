package integration

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// BenchmarkGateway compares calls through the gateway with direct ones, first
// when it is idle and then while it holds 150 blocking queries.
func BenchmarkGateway(b *testing.B) {
	c := cluster.Start(b, cluster.Options{})
	token, g := c.Mint(gatewayPolicy(c.Agent.Node)), newGate(b, c.Sandbox)
	d := c.Agent.NewDaemon(append(g.flags(), "-token-file", c.WriteFile("token", token.Secret))...)
	d.ConsulAddr = c.Agent.URL
	d.Start()
	d.WaitReady()
	g.must(http.MethodPut, "/v1/kv/watched", "before")

	// The two kinds of call take turns, so that they meet the same noise.
	compare := func(name string, calls int, method, path string, body func(call int) string) {
		var took [2][]time.Duration
		routes := [2][2]string{{strings.TrimPrefix(c.Agent.URL, "http://"), token.Secret}, {g.address, g.key}}
		for i := range 2 * calls {
			route, began := routes[i%2], time.Now()
			if reply := g.askAt(route[0], route[1], method, path, body(i)); reply.status != http.StatusOK {
				b.Fatalf("%s %s at %s: %v", method, path, route[0], reply)
			}
			took[i%2] = append(took[i%2], time.Since(began))
		}
		median := func(d []time.Duration) float64 { slices.Sort(d); return d[len(d)/2].Seconds() * 1000 }
		b.ReportMetric(median(took[0]), name+"-direct-ms")
		b.ReportMetric(median(took[1])-median(took[0]), name+"-added-ms")
	}
	empty := func(int) string { return "" }

	for b.Loop() {
		compare("read", 2000, http.MethodGet, "/v1/agent/services", empty)
		watchers := g.watchKey("watched", 150)
		compare("held-read", 1000, http.MethodGet, "/v1/agent/services", empty)
		var ids []string
		compare("held-register", 150, http.MethodPut, "/v1/agent/service/register", func(call int) string {
			ids = append(ids, fmt.Sprint("web-", call))
			return fmt.Sprintf(`{"Name": "web", "ID": %q}`, ids[call])
		})
		c.Agent.WaitServices(ids...)
		b.ReportMetric(float64(g.metric("blocking_queries")), "held-queries")

		value := cluster.UUID()
		g.must(http.MethodPut, "/v1/kv/watched", value)
		for _, reply := range watchers() {
			if reply.body != value {
				b.Fatalf("a blocking query got %v", reply)
			}
		}
		for _, id := range ids {
			c.Agent.Deregister(id)
		}
	}
	b.ReportMetric(0, "ns/op")
}
