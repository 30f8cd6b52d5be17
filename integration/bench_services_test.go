package integration

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// BenchmarkServiceTokens has 30 and then 300 services on a token each. At rest the leases have
// the printed hour. Then they are replaced by ones of two minutes that last four, to see the
// renewals and rotations of a day in a few minutes.
func BenchmarkServiceTokens(b *testing.B) {
	for _, count := range []int{30, 300} {
		b.Run(fmt.Sprintf("names=%d", count), func(b *testing.B) {
			n := newServiceNode(b, "")
			owner := n.Mint(cluster.RegistrationPolicy(n.Agent.Node))
			var names []string
			for i := range count {
				names = append(names, fmt.Sprint("app-", i))
				n.Agent.Register(owner, withCheck(names[i], names[i]))
			}
			for some := range slices.Chunk(names, 30) { // the script starts Vault's program twice for each role
				n.makeRoles(serviceFlags(some...))
			}
			n.Revoke(owner)
			vault := n.StartProxy(n.vault.URL)
			d := n.startDaemon("-vault-addr", vault.URL)
			d.WaitStatus("every service has moved", func(s cluster.Status) bool {
				return s.Code == 0 && len(s.Tokens) == count+1 && len(d.Events("move")) == count
			})
			<-time.After(15 * time.Second)

			const window = time.Minute
			before := d.Usage(b)
			<-time.After(window)
			rest := d.Usage(b)

			for _, name := range names {
				n.vault.Put("/v1/consul/roles/svc-"+name, object{"service_identities": name, "ttl": "2m", "max_ttl": "4m"})
			}
			d.Rotate("-name", "services")
			start, busyBefore := time.Now(), d.Usage(b)
			<-time.After(4 * time.Minute)
			busy := d.Usage(b)
			d.WaitHealthy()
			syncs, _ := spreadOf(slices.DeleteFunc(d.Consul.Requests("/v1/catalog/node-services/"), func(r cluster.Request) bool { return !r.Query.Has("consistent") }), start)
			renewals, mostRenewals := spreadOf(vault.Requests("/v1/sys/leases/renew"), start)
			mints, mostMints := spreadOf(vault.Requests("/v1/consul/creds/svc-"), start)
			for unit, value := range map[string]float64{
				"ns/op": 0, "rss-MiB": rest.RSSMiB, "peak-rss-MiB": busy.PeakMiB, "cpu-at-rest-%": 100 * float64(rest.CPU-before.CPU) / float64(window),
				"cpu-with-short-leases-%": 100 * float64(busy.CPU-busyBefore.CPU) / float64(4*time.Minute),
				"renewals":                renewals, "most-renewals-in-a-second": mostRenewals, "rotations": mints, "leader-readings": syncs, "most-rotations-in-a-second": mostMints,
				"KiB-written-at-rest": float64(rest.WrittenBytes-before.WrittenBytes) / 1024, "KiB-written-per-change": float64(busy.WrittenBytes-busyBefore.WrittenBytes) / 1024 / (renewals + mints),
			} {
				b.ReportMetric(value, unit)
			}
		})
	}
}

// spreadOf counts the requests after start, and those of the busiest second.
func spreadOf(requests []cluster.Request, start time.Time) (all, most float64) {
	perSecond := map[int64]float64{}
	for _, r := range requests {
		if r.Time.After(start) {
			perSecond[r.Time.Unix()]++
			all, most = all+1, max(most, perSecond[r.Time.Unix()])
		}
	}
	return all, most
}
