package integration

import (
	"fmt"
	"os"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// BenchmarkManyNames compares what a rotation of 20 names and one of 200 cost regkeep itself.
// The two nodes take turns, since the speed of a shared machine drifts.
func BenchmarkManyNames(b *testing.B) {
	const turns, mostRatio = 5, 12
	rotateFew, rotateMany := nodeWithNames(b, 20), nodeWithNames(b, 200)
	var few, many cluster.Usage
	for range turns {
		rotateFew(&few)
		rotateMany(&many)
	}
	cpuRatio, bytesRatio := float64(many.CPU)/float64(few.CPU), many.WrittenBytes/few.WrittenBytes
	for unit, value := range map[string]float64{
		"ns/op": 0, "x-cpu": cpuRatio, "x-written": bytesRatio,
		"20-cpu-s": few.CPU.Seconds() / turns, "20-KiB-written": few.WrittenBytes / 1024 / turns,
		"200-cpu-s": many.CPU.Seconds() / turns, "200-KiB-written": many.WrittenBytes / 1024 / turns,
	} {
		b.ReportMetric(value, unit)
	}
	if cpuRatio > mostRatio || bytesRatio > mostRatio {
		b.Errorf("200 names took %.1f times the CPU and %.1f times the bytes of 20", cpuRatio, bytesRatio)
	}
}

// nodeWithNames gives each name a lease, a sink and a service. Each call of rotate adds the mean CPU and
// bytes of a rotation to a sum, from the request until the revoked tokens have been asked about once more.
func nodeWithNames(b *testing.B, names int) (rotate func(sum *cluster.Usage)) {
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

	return func(sum *cluster.Usage) {
		before := d.Usage(b)
		for range rounds {
			d.Rotate("-revoke-now")
		}
		<-time.After(lastQuestions)
		after := d.Usage(b)
		d.WaitStatus("only the new tokens are left", func(s cluster.Status) bool { return s.Code == 0 && len(s.Tokens) == names+1 })
		sum.CPU += (after.CPU - before.CPU) / rounds
		sum.WrittenBytes += (after.WrittenBytes - before.WrittenBytes) / rounds
	}
}
