package integration

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"regkeep/agent/setup/servers"
	"regkeep/integration/cluster"
)

// BenchmarkSetupServers sets up 500 nodes from nothing. The baseline sends the requests of a recorded run
// again. Each run has new servers.
func BenchmarkSetupServers(b *testing.B) {
	const nodes = 500
	var names strings.Builder
	for i := range nodes {
		fmt.Fprintf(&names, "node-%03d\n", i)
	}
	flagsFor := func(s *serversSite) []string {
		return []string{"-nodes-from", s.WriteFile("nodes.txt", names.String()), "-out", "creds", "-apply"}
	}
	runDirectly := func(s *serversSite) time.Duration {
		binary := s.PlainRegkeep()
		return timed(func() {
			result := s.StartBinary(binary, s.env(s.Server().URL, s.vault.URL), s.arguments(flagsFor(s)...)...).Result()
			if result.Code != 0 {
				b.Fatalf("%.500s", result)
			}
		})
	}

	var recorded []cluster.Request
	var plain, whole time.Duration
	b.Run("record", func(b *testing.B) {
		s := newServersSite(b)
		if result := s.start(flagsFor(s)...).Result(); result.Code != 0 {
			b.Fatalf("%.500s", result)
		}
		recorded = slices.Concat(s.toConsul.Requests(""), s.toVault.Requests(""))
		slices.SortStableFunc(recorded, func(a, b cluster.Request) int { return a.Time.Compare(b.Time) })
		// The three requests that try the engine need a token and a lease that other servers do not have.
		recorded = slices.DeleteFunc(recorded, func(r cluster.Request) bool {
			return strings.Contains(r.Path, "/creds/") || r.Path == "/v1/sys/leases/revoke" ||
				strings.HasPrefix(r.Path, "/v1/acl/token/")
		})
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(float64(len(recorded)), "requests")
	})
	plainRun := func(b *testing.B) {
		s := newServersSite(b)
		took := timed(func() { s.replay(recorded) })
		if made := len(s.listVault(fmt.Sprintf("auth/approle/role/regkeep-node-%03d/secret-id", nodes-1))); made != 1 {
			b.Fatalf("the last node has %d secret IDs", made)
		}
		plain += took
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(took.Seconds(), "s")
	}
	setupRun := func(b *testing.B) {
		took := runDirectly(newServersSite(b))
		whole += took
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(took.Seconds(), "s")
	}
	// In this order, a machine that slows down or speeds up favours neither.
	b.Run("plain-1", plainRun)
	b.Run("setup-1", setupRun)
	b.Run("setup-2", setupRun)
	b.Run("plain-2", func(b *testing.B) {
		plainRun(b)
		b.ReportMetric(whole.Seconds()/plain.Seconds(), "ratio")
	})
}

// replay sends the requests in their order, as many at once as setup does. It waits only where it must:
// when the writes turn from one collection to another, which may use what the first has made.
func (s *serversSite) replay(requests []cluster.Request) {
	s.t.Helper()
	var group errgroup.Group
	group.SetLimit(servers.Concurrency)
	wait := func() {
		if err := group.Wait(); err != nil {
			s.t.Fatal(err)
		}
	}
	collection, hasWritten := "", false
	for _, r := range requests {
		// The path's start and its depth tell a collection, as in /v1/auth/approle/role/NAME/secret-id.
		parts := strings.Split(r.Path, "/")
		next := fmt.Sprint(parts[:min(len(parts), 4)], len(parts))
		if next != collection && (hasWritten || isSetupWrite(r)) {
			wait()
		}
		collection, hasWritten = next, hasWritten || isSetupWrite(r)
		to := s.vault.Client
		if r.Header.Get("X-Consul-Token") != "" {
			to = s.Server().Client
		}
		group.Go(func() error {
			_, err := to.Raw(r.Method, r.Path+"?"+r.Query.Encode(), []byte(r.Body))
			if r.Method == http.MethodGet && err != nil && strings.HasPrefix(err.Error(), "status 404") {
				return nil
			}
			return err
		})
	}
	wait()
}
