package integration

import (
	"fmt"
	"os"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// BenchmarkManyNames compares what a rotation of 20 names and one of 200 cost regkeep itself.
func BenchmarkManyNames(b *testing.B) {
	const mostRatio = 12
	var few cluster.Usage
	for _, names := range []int{20, 200} {
		b.Run(fmt.Sprintf("names=%d", names), func(b *testing.B) {
			cost := costOfRotation(b, names)
			if few.CPU == 0 {
				few = cost
			}
			cpuRatio, bytesRatio := float64(cost.CPU)/float64(few.CPU), cost.WrittenBytes/few.WrittenBytes
			for unit, value := range map[string]float64{
				"ns/op": 0, "cpu-s": cost.CPU.Seconds(), "KiB-written": cost.WrittenBytes / 1024,
				"x-cpu": cpuRatio, "x-written": bytesRatio,
			} {
				b.ReportMetric(value, unit)
			}
			if cpuRatio > mostRatio || bytesRatio > mostRatio {
				b.Errorf("it took %s and %.0f KiB: %.1f times the CPU and %.1f times the bytes of 20 names",
					cost.CPU, cost.WrittenBytes/1024, cpuRatio, bytesRatio)
			}
		})
	}
}

// costOfRotation gives each name a lease, a sink and a service. It returns the mean CPU and bytes
// of a rotation, from the request until the revoked tokens have been asked about once more.
func costOfRotation(b *testing.B, names int) cluster.Usage {
	const rounds, lastQuestions = 2, 5 * time.Second
	c := cluster.Start(b, cluster.Options{})
	vault := c.StartVault()
	vault.AddRole("web", cluster.RegistrationPolicy(c.Agent.Node), time.Hour, time.Hour)
	sink := func(i int) string { return c.Path(fmt.Sprint("sink-", i)) }
	settings := ""
	for i := range names {
		settings += fmt.Sprintf(`token "team-%[1]d" {
			vault_creds    = "consul/creds/web"
			token_sink     = %[2]q
			adopt_services = ["team-%[1]d-*"]
		}
		`, i, sink(i))
	}
	d := c.Agent.NewDaemon("-config", c.WriteFile("regkeep.hcl", settings),
		"-vault-addr", vault.URL, "-vault-token-file", c.WriteFile("login", vault.NewToken(time.Hour, "web")),
		"-cleanup-token-file", c.WriteFile("cleanup-token", c.Mint(cluster.CleanupPolicy(c.Agent.Node)).Secret))
	d.ConsulAddr = c.Agent.URL
	d.Start()
	d.WaitStatus("every name has a token", func(s cluster.Status) bool { return s.Code == 0 && len(s.Tokens) == names+1 })
	for i := range names {
		cluster.Eventually(b, "the sink is written", func() error { _, err := os.Stat(sink(i)); return err })
		c.Agent.Register(c.ReadToken(sink(i)), withCheck(fmt.Sprint("web-", i), "web"))
	}
	d.WaitStatus("the services are in order", func(s cluster.Status) bool { return s.Code == 0 && len(s.Entries) == names })

	before := d.Usage(b)
	for range rounds {
		d.Rotate("-revoke-now")
	}
	<-time.After(lastQuestions)
	after := d.Usage(b)
	d.WaitStatus("only the new tokens are left", func(s cluster.Status) bool { return s.Code == 0 && len(s.Tokens) == names+1 })
	return cluster.Usage{CPU: (after.CPU - before.CPU) / rounds, WrittenBytes: (after.WrittenBytes - before.WrittenBytes) / rounds}
}
