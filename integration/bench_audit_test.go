package integration

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"regkeep/integration/cluster"
)

// inParallel calls f for 0 to n-1, 32 at a time.
func inParallel(b *testing.B, n int, f func(i int) error) {
	b.Helper()
	var group errgroup.Group
	group.SetLimit(32)
	for i := range n {
		group.Go(func() error { return f(i) })
	}
	if err := group.Wait(); err != nil {
		b.Fatal(err)
	}
}

// plantLeaks makes tokens as Vault does, for a role that has no lease.
func (r *leakRig) plantLeaks(b *testing.B, count int) {
	r.vault.AddRole("lost", `key "a" { policy = "read" }`, time.Second, time.Second)
	var role struct {
		Data struct {
			Policies []string `json:"consul_policies"`
		}
	}
	r.vault.Get("/v1/consul/roles/lost", &role)
	inParallel(b, count, func(int) error {
		description := fmt.Sprint("Vault lost approle ", time.Now().UnixNano())
		return r.Server().Do(http.MethodPut, "/v1/acl/token", object{"Description": description, "Policies": []object{{"Name": role.Data.Policies[0]}}}, nil)
	})
	<-time.After(2 * time.Second)
}

// plantRunningFleet gives the catalog nodes with ten running allocations each, of 100 jobs.
// It returns a stand-in for their Nomad.
func plantRunningFleet(b *testing.B, c *cluster.Cluster, nodes int) (nomadURL string) {
	const pageSize = 2000
	var rows, allocations, clients []object
	answers := map[string]object{"/v1/acl/token/self": {"Type": "management"}}
	for i := range nodes {
		node, nodeID := fmt.Sprint("worker-", i), cluster.UUID()
		rows, clients = append(rows, plantedNode(c, node)...), append(clients, object{"ID": nodeID, "Status": "ready"})
		for j := range 10 {
			id, job := workloadID("web"), fmt.Sprint("job-", (i+j)%100)
			rows = append(rows, setService(node, id), setCheck(node, cluster.CheckID(id), id))
			allocations = append(allocations, object{
				"ID": allocationIn(id), "Namespace": "default", "JobID": job, "TaskGroup": "app", "NodeID": nodeID,
				"DesiredStatus": "run", "ClientStatus": "running", "CreateTime": time.Now().UnixNano(),
			})
		}
	}
	transact(c, rows)
	encode := func(list []object) (pages [][]byte) {
		for page := range slices.Chunk(list, pageSize) {
			text, _ := json.Marshal(page) // it has only plain values
			pages = append(pages, text)
		}
		return pages
	}
	lists := map[string][][]byte{"/v1/allocations": encode(allocations), "/v1/nodes": encode(clients), "/v1/regions": {[]byte(`["global"]`)}}
	detail := object{"ClientStatus": "running", "Job": object{"TaskGroups": []object{{
		"Name": "app", "Tasks": []object{{"Name": "app"}}, "Services": []object{{"Name": "web"}},
	}}}}
	nomad := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Nomad-Index", "1")
		w.Header().Set("X-Nomad-LastContact", "0")
		page, _ := strconv.Atoi(r.FormValue("next_token")) // the first has none
		if pages, isList := lists[r.URL.Path]; isList {
			if page+1 < len(pages) {
				w.Header().Set("X-Nomad-NextToken", strconv.Itoa(page+1))
			}
			_, _ = w.Write(pages[page])
		} else if strings.HasPrefix(r.URL.Path, "/v1/allocation/") {
			_ = json.NewEncoder(w).Encode(detail)
		} else {
			_ = json.NewEncoder(w).Encode(answers[r.URL.Path])
		}
	}))
	b.Cleanup(nomad.Close)
	return nomad.URL
}

// replayReads sends recorded requests again, as many at a time as audit does, and decodes each answer.
func replayReads(b *testing.B, server string, requests []cluster.Request) time.Duration {
	client, start := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 32}}, time.Now()
	defer client.CloseIdleConnections()
	inParallel(b, len(requests), func(i int) error {
		sent := requests[i]
		request, err := http.NewRequestWithContext(b.Context(), sent.Method, server+sent.Path+"?"+sent.Query.Encode(), strings.NewReader(sent.Body))
		if err != nil {
			return err
		}
		request.Header = sent.Header.Clone()
		request.Header.Del("Accept-Encoding")
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		var decoded any // whatever the server sends
		if err == nil && response.StatusCode == http.StatusOK {
			err = json.Unmarshal(body, &decoded)
		}
		return err
	})
	return time.Since(start)
}

// BenchmarkAudit reads 5,000 nodes with 50,000 instances and 20,000 leaked tokens, and a tenth of that.
func BenchmarkAudit(b *testing.B) {
	const rounds, mostRatio, mostMiB = 3, 2, 200
	var smallSeconds, smallMiB float64
	for _, nodes := range []int{500, 5000} {
		b.Run(fmt.Sprint("nodes=", nodes), func(b *testing.B) {
			r := newLeakRig(b, cluster.Options{})
			nomadURL := plantRunningFleet(b, r.Cluster, nodes)
			r.plantLeaks(b, 4*nodes)
			audit := func(consul, nomad string) (time.Duration, float64) {
				command := r.StartRegkeep(r.env(), "audit", "-consul-addr", consul, "-nomad-addr", nomad, "-vault-mount", "consul", "-min-age", "0s")
				return timeCommand(b, command, 3, fmt.Sprintf("0 of %d nodes, and %d tokens are leaked", nodes+2, 4*nodes))
			}
			nomad := r.StartProxy(nomadURL)
			audit(r.consul.URL, nomad.URL)
			var bare, audits []time.Duration
			var mib float64
			for range rounds {
				bare = append(bare, replayReads(b, r.Agent.URL, r.consul.Requests(""))+replayReads(b, nomadURL, nomad.Requests("")))
				took, peak := audit(r.Agent.URL, nomadURL)
				audits, mib = append(audits, took), max(mib, peak)
			}
			seconds := medianSeconds(audits)
			smallSeconds, smallMiB = cmp.Or(smallSeconds, seconds), cmp.Or(smallMiB, mib)
			for unit, value := range map[string]float64{
				"ns/op": 0, "audit-s": seconds, "plain-s": medianSeconds(bare), "x-plain": seconds / medianSeconds(bare),
				"peak-MiB": mib, "x-time-of-500": seconds / smallSeconds, "x-memory-of-500": mib / smallMiB,
			} {
				b.ReportMetric(value, unit)
			}
			if seconds > mostRatio*medianSeconds(bare) || mib > mostMiB {
				b.Errorf("it took %.1f s against %.1f s, and %.0f MiB", seconds, medianSeconds(bare), mib)
			}
		})
	}
}

// BenchmarkTokenDeletes times a bystander's writes while 20,000 tokens are deleted. Its baseline is the time before and after.
func BenchmarkTokenDeletes(b *testing.B) {
	const tokens, mostRatio, quiet = 20000, 2, 15 * time.Second
	r := newLeakRig(b, cluster.Options{})
	r.plantLeaks(b, tokens)
	r.mayDelete()
	write := func(during func()) (times []time.Duration) {
		var writing sync.WaitGroup
		done := make(chan struct{})
		writing.Go(func() {
			for tick := time.Tick(20 * time.Millisecond); ; {
				select {
				case <-done:
					return
				case <-tick:
				}
				start := time.Now()
				if err := r.Agent.Do(http.MethodPut, "/v1/kv/bystander", start, nil); err != nil {
					b.Error(err)
				}
				times = append(times, time.Since(start))
			}
		})
		during()
		close(done)
		writing.Wait()
		return times
	}
	rest := func() { <-time.After(quiet) }
	alone := write(rest)
	var took time.Duration
	beside := write(func() {
		command := r.StartRegkeep(r.env(), "cleanup", "-tokens", "-apply", "-consul-addr", r.Agent.URL, "-vault-mount", "consul",
			"-min-age", "0s", "-max-deletes", fmt.Sprint(tokens))
		took, _ = timeCommand(b, command, 0, fmt.Sprintf("Removed %d tokens", tokens))
	})
	alone = append(alone, write(rest)...)
	p99 := func(times []time.Duration) float64 {
		return slices.Sorted(slices.Values(times))[len(times)*99/100].Seconds() * 1000
	}
	for unit, value := range map[string]float64{
		"ns/op": 0, "cleanup-s": took.Seconds(), "alone-p99-ms": p99(alone), "beside-p99-ms": p99(beside), "x-alone": p99(beside) / p99(alone),
	} {
		b.ReportMetric(value, unit)
	}
	if p99(beside) > mostRatio*p99(alone) {
		b.Errorf("a bystander's write took %.1f ms, and %.1f ms alone", p99(beside), p99(alone))
	}
}
