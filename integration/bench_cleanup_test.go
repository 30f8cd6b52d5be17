package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"regkeep/integration/cluster"
)

// cleanupRounds is how often each side of a comparison runs; the medians are compared.
const cleanupRounds = 5

func medianSeconds(times []time.Duration) float64 {
	return slices.Sorted(slices.Values(times))[len(times)/2].Seconds()
}

// transact writes to the catalog in the largest transactions that every Consul takes.
func transact(c *cluster.Cluster, operations []object) {
	for batch := range slices.Chunk(operations, 64) {
		c.Server().Put("/v1/txn", batch)
	}
}

func setService(node, id string) object {
	return object{"Service": object{"Verb": "set", "Node": node, "Service": object{"ID": id, "Service": "web", "Port": 8080}}}
}

func setCheck(node, id, serviceID string) object {
	return object{"Check": object{"Verb": "set", "Check": object{"Node": node, "CheckID": id, "Name": id, "ServiceID": serviceID, "Status": "passing"}}}
}

var peakRSS = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)

func timeCleanup(b *testing.B, c *cluster.Cluster, code int, mention string, flags ...string) (took time.Duration, mib float64) {
	b.Helper()
	return timeCommand(b, c.StartRegkeep(nil, append([]string{"cleanup", "-consul-addr", c.Agent.URL}, flags...)...), code, mention)
}

// timeCommand waits for a command that has just started, and samples its peak memory, in MiB. The figure that
// wait4 gives would include this process's own, from before the exec.
func timeCommand(b *testing.B, command *cluster.Command, code int, mention string) (took time.Duration, mib float64) {
	b.Helper()
	start := time.Now()
	for tick := time.Tick(10 * time.Millisecond); command.Running(); <-tick {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", command.PID())) // It may just have ended.
		if match := peakRSS.FindSubmatch(status); match != nil {
			kib, _ := strconv.ParseFloat(string(match[1]), 64)
			mib = kib / 1024
		}
	}
	took = time.Since(start)
	if result := command.Result(); result.Code != code || !strings.Contains(result.Stdout, mention) {
		b.Fatalf("want exit code %d and %q, got %.2000s", code, mention, result)
	}
	return took, mib
}

// BenchmarkCleanupOrphans compares a whole run, less its default grace, with bare
// catalog deletes through the same agent under the same token.
func BenchmarkCleanupOrphans(b *testing.B) {
	const orphans, grace = 2000, 5 * time.Second
	c := cluster.Start(b, cluster.Options{AgentPolicy: cluster.BlindCleanupPolicy})
	token := c.Mint(cluster.CleanupPolicy(c.Agent.Node)).Secret
	tokenFile := c.WriteFile("token", token)
	var ids []string
	var rows []object
	for i := range orphans {
		id := fmt.Sprint("web-", i)
		ids, rows = append(ids, id), append(rows, setService(c.Agent.Node, id), setCheck(c.Agent.Node, cluster.CheckID(id), id))
	}

	var bare, swept []time.Duration
	for range cleanupRounds * b.N {
		transact(c, rows)
		start := time.Now()
		var group errgroup.Group
		group.SetLimit(16)
		for _, id := range ids {
			group.Go(func() error {
				return c.Agent.As(token).Do(http.MethodPut, catalogDelete, object{"Node": c.Agent.Node, "ServiceID": id}, nil)
			})
		}
		if err := group.Wait(); err != nil {
			b.Fatal(err)
		}
		bare = append(bare, time.Since(start))

		transact(c, rows)
		took, _ := timeCleanup(b, c, 0, fmt.Sprintf("Removed %d of", orphans), "-cleanup-token-file", tokenFile, "-apply")
		swept = append(swept, took-grace)
		c.Agent.WaitServices()
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(medianSeconds(bare), "bare-s")
	b.ReportMetric(medianSeconds(swept), "cleanup-s")
	b.ReportMetric(medianSeconds(swept)/medianSeconds(bare), "x-bare")
}

// plantedNode looks to regkeep like a node with an agent. The leader reaps a node with a "serfHealth"
// that gossip does not know. It minds the letter case, and regkeep does not.
func plantedNode(c *cluster.Cluster, node string) []object {
	return []object{
		{"Node": object{"Verb": "set", "Node": object{"Node": node, "Address": c.Agent.Host, "Datacenter": "dc1"}}},
		setCheck(node, "SerfHealth", ""),
	}
}

// plantFleet gives the catalog nodes with ten allocations each, and returns a
// stand-in for their Nomad, which cannot have that many real clients. One
// allocation on every tenth node is complete.
func plantFleet(b *testing.B, c *cluster.Cluster, nodes int) (nomadURL string) {
	answers := map[string]any{}
	var rows, stubs []object
	for i := range nodes {
		node, nodeID := fmt.Sprint("worker-", i), cluster.UUID()
		rows = append(rows, plantedNode(c, node)...)
		var allocations []object
		for j := range 10 {
			id, status := workloadID("web"), "running"
			if i%10 == 0 && j == 0 {
				status = "complete"
			}
			rows = append(rows, setService(node, id), setCheck(node, cluster.CheckID(id), id))
			allocations = append(allocations, object{"ID": allocationIn(id), "ClientStatus": status})
		}
		stubs = append(stubs, object{"ID": nodeID, "Name": node})
		answers["/v1/node/"+nodeID] = object{"ID": nodeID, "Status": "ready", "Attributes": object{"unique.consul.name": node, "consul.datacenter": "dc1"}}
		answers["/v1/node/"+nodeID+"/allocations"] = allocations
	}
	answers["/v1/nodes"] = stubs
	transact(c, rows)
	nomad := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Nomad-Index", "1")
		w.Header().Set("X-Nomad-LastContact", "0")
		_ = json.NewEncoder(w).Encode(answers[r.URL.Path]) // The run fails if this does.
	}))
	b.Cleanup(nomad.Close)
	return nomad.URL
}

// BenchmarkCleanupAllNodes plans 2,000 nodes, and 200 as the baseline. Time that
// grows linearly gives an x-linear of 1.
func BenchmarkCleanupAllNodes(b *testing.B) {
	plan := func(nodes int) (seconds, mib float64) {
		c := cluster.Start(b, cluster.Options{})
		flags := []string{"-all-nodes", "-grace", "1ms", "-nomad-addr", plantFleet(b, c, nodes),
			"-cleanup-token-file", c.WriteFile("token", c.Mint(datacenterCleanupPolicy).Secret)}
		var times []time.Duration
		for range cleanupRounds * b.N {
			took, peak := timeCleanup(b, c, 3, fmt.Sprintf("%d nodes and found %d orphans", nodes+2, nodes/10), flags...)
			times, mib = append(times, took), max(mib, peak)
		}
		return medianSeconds(times), mib
	}
	small, smallMiB := plan(200)
	large, largeMiB := plan(2000)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(small, "200-nodes-s")
	b.ReportMetric(smallMiB, "200-nodes-MiB")
	b.ReportMetric(large, "2000-nodes-s")
	b.ReportMetric(largeMiB, "2000-nodes-MiB")
	b.ReportMetric(large/small/10, "x-linear")
}
