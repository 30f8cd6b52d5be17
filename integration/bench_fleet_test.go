package integration

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// BenchmarkFleet copies one real daemon's summary for 5,000 nodes. Each has a session of its own.
func BenchmarkFleet(b *testing.B) {
	const nodes, runs = 5000, 9
	s := newFleetSite(b, 1)
	d, _ := s.startDaemon(s.Agent, "-fleet-ttl", "30s")
	s.waitStates("client-1 ok")
	server := s.Server()

	// A leader writes a barrier every minute, so a cluster without regkeep is the baseline.
	idle := cluster.Start(b, cluster.Options{}).Server()
	<-time.After(10 * time.Second) // for the writes of its start
	with, without := raftIndex(server), raftIndex(idle)
	<-time.After(time.Minute)
	with, without = raftIndex(server)-with, raftIndex(idle)-without
	var summary json.RawMessage
	server.Get("/v1/kv/"+fleetPrefix+"/client-1?raw", &summary)
	d.Stop()

	// The nodes are not in the catalog: the leader would reap those that are no members.
	for i := range nodes {
		name := fmt.Sprintf("node-%04d", i)
		var session struct{ ID string }
		server.Must(http.MethodPut, "/v1/session/create", object{"Name": name}, &session)
		server.Put("/v1/kv/"+fleetPrefix+"/"+name+"?acquire="+session.ID, summary)
	}
	paths := []string{"/v1/kv/" + fleetPrefix + "/?recurse", "/v1/health/state/any?filter=" + url.QueryEscape(`CheckID == "serfHealth"`)}
	allOK := fmt.Sprintf("of %d nodes, %[1]d ok", nodes)
	var bare, decoded, whole []time.Duration
	for range runs {
		bare = append(bare, timed(func() { readAll(b, server.URL, s.reader, paths) }))
		decoded = append(decoded, timed(func() {
			var keys []struct {
				Key, Session string
				Value        []byte
			}
			var checks []struct{ Node, Status string }
			server.As(s.reader.Secret).Get(paths[0], &keys)
			server.As(s.reader.Secret).Get(paths[1], &checks)
		}))
		whole = append(whole, timed(func() {
			if result := s.run(s.reader, "-skip", "server-*", "-skip", "client-*"); result.Code != 0 || !strings.Contains(result.Stdout, allOK) {
				b.Fatalf("%.500s", result)
			}
		}))
	}
	proxy := s.StartProxy(server.URL)
	s.run(s.reader, "-consul-addr", proxy.URL)
	for unit, value := range map[string]float64{
		"ns/op": 0, "fleet-s": medianSeconds(whole), "bare-s": medianSeconds(bare), "decoded-s": medianSeconds(decoded), "ratio-to-bare": medianSeconds(whole) / medianSeconds(bare),
		"ratio-to-decoded": medianSeconds(whole) / medianSeconds(decoded), "requests": float64(len(proxy.Requests(""))), "summary-bytes": float64(len(summary)),
		"raft-writes-at-rest": with, "raft-writes-without-regkeep": without,
	} {
		b.ReportMetric(value, unit)
	}
}

func raftIndex(server *cluster.Agent) float64 {
	var self struct {
		Stats struct {
			Raft struct {
				Index float64 `json:"last_log_index,string"`
			}
		}
	}
	server.Get("/v1/agent/self", &self)
	return self.Stats.Raft.Index
}

func timed(f func()) time.Duration {
	start := time.Now()
	f()
	return time.Since(start)
}

// readAll reads the answers and throws them away.
func readAll(b *testing.B, base string, token cluster.Token, paths []string) {
	b.Helper()
	client := &http.Client{Transport: &http.Transport{DisableCompression: true, DisableKeepAlives: true}}
	for _, path := range paths {
		req, _ := http.NewRequestWithContext(b.Context(), http.MethodGet, base+path, nil)
		req.Header.Set("X-Consul-Token", token.Secret)
		resp, err := client.Do(req)
		if err != nil {
			b.Fatal(err)
		}
		_, _ = io.Copy(io.Discard, resp.Body)
		_ = resp.Body.Close()
	}
}
