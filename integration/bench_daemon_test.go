package integration

import (
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"regkeep/integration/cluster"
)

// rig is two client agents with the same services. regkeep runs beside the first;
// the second is the baseline.
type rig struct {
	*cluster.Cluster
	b        *testing.B
	baseline *cluster.Agent
	daemon   *cluster.Daemon
	services int
	first    cluster.Token // that the services were registered with
}

func newRig(b *testing.B, services int) *rig {
	const telemetry = `telemetry { prometheus_retention_time = "1h" disable_hostname = true }`
	c := cluster.Start(b, cluster.Options{Clients: 2, Config: map[string]string{"client-1": telemetry, "client-2": telemetry}})
	r := &rig{Cluster: c, b: b, baseline: c.Clients[1], services: services}
	r.first = r.mint(c.Agent)
	r.registerAll(c.Agent, r.first)
	r.daemon = c.Agent.NewDaemon("-token-file", c.WriteFile("token", r.first.Secret), "-adopt", "frozen-*", "-overlap", "1s",
		"-cleanup-token-file", c.WriteFile("cleanup-token", c.Mint(cluster.CleanupPolicy(c.Agent.Node)).Secret))
	r.daemon.ConsulAddr = c.Agent.URL
	b.ReportMetric(0, "ns/op")
	return r
}

func atBothSizes(b *testing.B, run func(*rig)) {
	for _, services := range []int{100, 1000} {
		b.Run(fmt.Sprintf("services=%d", services), func(b *testing.B) {
			r := newRig(b, services)
			r.registerAll(r.baseline, r.mint(r.baseline))
			run(r)
		})
	}
}

func (r *rig) mint(agent *cluster.Agent) cluster.Token {
	return r.Mint(cluster.RegistrationPolicy(agent.Node))
}

func withCheck(id, name string) object {
	return object{"ID": id, "Name": name, "Port": 8080, "Check": object{"CheckID": cluster.CheckID(id), "TTL": "1h", "Status": "passing"}}
}

// registerAll is the bare re-registration loop.
func (r *rig) registerAll(agent *cluster.Agent, token cluster.Token) {
	for i := range r.services {
		agent.Register(token, withCheck(fmt.Sprint("web-", i), "web"))
	}
}

func (r *rig) start() {
	r.daemon.Start()
	r.daemon.WaitHealthy()
}

// rotate returns the time from the new token's file until `regkeep rotate` says
// that the catalog has confirmed every move.
func (r *rig) rotate() time.Duration {
	token := r.mint(r.Agent)
	start := time.Now()
	r.WriteFile("token", token.Secret)
	r.daemon.Rotate()
	took := time.Since(start)
	if err := r.Agent.AllOn(token); err != nil {
		r.b.Fatal(err)
	}
	return took
}

func BenchmarkRotation(b *testing.B) {
	atBothSizes(b, func(r *rig) {
		const rounds = 5
		r.start()
		var bare, rotations []time.Duration
		for range rounds * r.b.N {
			token := r.mint(r.baseline)
			start := time.Now()
			r.registerAll(r.baseline, token)
			bare = append(bare, time.Since(start))
			rotations = append(rotations, r.rotate())
		}
		r.b.ReportMetric(medianSeconds(bare), "bare-s")
		r.b.ReportMetric(medianSeconds(rotations), "rotation-s")
		r.b.ReportMetric(medianSeconds(rotations)/medianSeconds(bare), "x-bare")
	})
}

const latencySamples = 100

// latency registers services on tokens of their own, and times for each how long
// after act the catalog shows status, or no row for "". With revoke, the token dies
// first. The samples overlap, at random moments.
func (r *rig) latency(agent *cluster.Agent, prefix string, revoke bool, act, status string) (p50, p99 float64) {
	tokens := make([]cluster.Token, latencySamples)
	for i := range tokens {
		tokens[i] = r.mint(agent)
		agent.Register(tokens[i], withCheck(fmt.Sprint(prefix, i), fmt.Sprint(prefix, i)))
	}
	if revoke && status == "" && r.Version.AtLeast("1.15") {
		r.Revoke(agent.Token) // or the agent would delete the row with that
	}
	times, random := make([]time.Duration, latencySamples), rand.New(rand.NewPCG(7, 7))
	var group errgroup.Group
	for i, token := range tokens {
		if revoke {
			<-time.After(time.Duration(random.Int64N(int64(time.Second))))
			r.Revoke(token)
		}
		id, start := fmt.Sprint(prefix, i), time.Now()
		agent.Put(fmt.Sprintf(act, id), nil)
		group.Go(func() error {
			for tick := time.Tick(10 * time.Millisecond); time.Since(start) < cluster.Patience; <-tick {
				var checks []struct{ Status string }
				if err := r.Server().Do(http.MethodGet, "/v1/health/checks/"+id, nil, &checks); err != nil {
					return err
				}
				if len(checks) == 0 && status == "" || len(checks) == 1 && checks[0].Status == status {
					times[i] = time.Since(start)
					return nil
				}
			}
			return fmt.Errorf("the catalog never followed for %s", id)
		})
	}
	if err := group.Wait(); err != nil {
		r.b.Fatal(err)
	}
	slices.Sort(times)
	return times[latencySamples/2].Seconds(), times[latencySamples*99/100-1].Seconds()
}

func (r *rig) compareLatency(prefix, act, status string) {
	r.start()
	_, live := r.latency(r.baseline, "live-", false, act, status)
	p50, p99 := r.latency(r.Agent, prefix, true, act, status)
	r.b.ReportMetric(live, "live-token-p99-s")
	r.b.ReportMetric(p50, "p50-s")
	r.b.ReportMetric(p99, "p99-s")
}

func BenchmarkFrozenHealth(b *testing.B) {
	atBothSizes(b, func(r *rig) { r.compareLatency("frozen-", "/v1/agent/check/fail/%s-ttl", "critical") })
}

func BenchmarkBlockedDeregistration(b *testing.B) {
	atBothSizes(b, func(r *rig) { r.compareLatency("blocked-", "/v1/agent/service/deregister/%s", "") })
}

var rpcCounter = regexp.MustCompile(`(?m)^consul_client_rpc (\S+)$`)

// serverCalls is the agent's own count of all that it has asked of the servers.
func (r *rig) serverCalls(agent *cluster.Agent) float64 {
	req, err := http.NewRequestWithContext(r.b.Context(), http.MethodGet, agent.URL+"/v1/agent/metrics?format=prometheus", nil)
	if err != nil {
		r.b.Fatal(err)
	}
	req.Header.Set("X-Consul-Token", r.Root)
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		r.b.Fatal(err)
	}
	defer func() { _ = resp.Body.Close() }()
	body, err := io.ReadAll(resp.Body)
	match := rpcCounter.FindSubmatch(body)
	if err != nil || match == nil {
		r.b.Fatalf("no count of RPCs in the agent's metrics: %v", err)
	}
	calls, _ := strconv.ParseFloat(string(match[1]), 64)
	return calls
}

var restFor = flag.Duration("rest", 3*time.Minute, "how long BenchmarkAtRest watches")

// BenchmarkAtRest measures after three rotations, so that memory has been used.
func BenchmarkAtRest(b *testing.B) {
	atBothSizes(b, func(r *rig) {
		const settle = 15 * time.Second
		window := *restFor
		r.daemon.ConsulAddr = ""
		r.start()
		for range 3 {
			r.rotate()
		}
		r.Agent.Register(r.mint(r.Agent), withCheck("foreign", "web")) // so that there is a token to probe
		<-time.After(settle)

		seen, calls := len(r.daemon.Consul.Requests("")), r.serverCalls(r.Agent)-r.serverCalls(r.baseline)
		before, agentBefore, baselineBefore := r.daemon.Usage(r.b), r.Agent.Usage(), r.baseline.Usage()
		<-time.After(window)
		after, agentAfter, baselineAfter := r.daemon.Usage(r.b), r.Agent.Usage(), r.baseline.Usage()
		calls = r.serverCalls(r.Agent) - r.serverCalls(r.baseline) - calls

		var toServers, writes float64
		for _, request := range r.daemon.Consul.Requests("")[seen:] {
			if !strings.HasPrefix(request.Path, "/v1/agent/") {
				toServers++
			}
			if request.Method != http.MethodGet {
				writes++
			}
		}
		share := func(from, to cluster.Usage) float64 { return 100 * float64(to.CPU-from.CPU) / float64(window) }
		for unit, value := range map[string]float64{
			"rss-MiB": after.RSSMiB, "peak-rss-MiB": after.PeakMiB, "agent-rss-MiB": baselineAfter.RSSMiB,
			"cpu-%": share(before, after), "agent-alone-cpu-%": share(baselineBefore, baselineAfter), "agent-polled-cpu-%": share(agentBefore, agentAfter),
			"server-requests/min": toServers / window.Minutes(), "added-agent-rpcs/min": calls / window.Minutes(),
			"consul-writes": writes, "disk-bytes": after.WrittenBytes - before.WrittenBytes,
		} {
			r.b.ReportMetric(value, unit)
		}
	})
}
