package integration

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"regkeep/integration/envoy"
)

// BenchmarkMesh has the streams of 200 sidecars pass the gateway, with the default overlap.
func BenchmarkMesh(b *testing.B) {
	const count = 200
	m := newMeshNode(b, time.Hour, nil)
	m.start()
	m.addSidecar("web")
	for i := range count - 1 {
		service := withSidecar(fmt.Sprint("idle-", i), "idle")
		m.viaKey().Put("/v1/agent/service/register", service)
	}
	m.daemon.WaitPass()
	keyed := m.bootstrap(m.gate.key, m.gatewayXDS, "-sidecar-for", "web")
	bare := keyed
	bare.Token, bare.Network, bare.Address = m.Root, "tcp", m.StartBareProxy(m.agentXDS, "grpc")

	for b.Loop() {
		before := m.daemon.Usage(b).RSSMiB
		proxies := []*envoy.Proxy{envoy.Start(b, keyed)}
		for i := range count - 1 {
			idle := keyed
			idle.ID, idle.Cluster = fmt.Sprint("idle-", i, "-sidecar-proxy"), "idle"
			proxies = append(proxies, envoy.Start(b, idle))
		}
		baseline := envoy.Start(b, bare)
		for _, p := range append(proxies, baseline) {
			waitConfigured(b, p)
		}

		// Both streams are the same proxy's, so Consul sends each update on both at once.
		var later []time.Duration
		for range 101 {
			address := m.moveDB()
			later = append(later, waitSent(b, proxies[0], address).Sub(waitSent(b, baseline, address)))
		}
		b.ReportMetric(medianSeconds(later)*1000, "after-bare-ms")
		b.ReportMetric(m.daemon.Usage(b).RSSMiB-before, "streams-MiB")

		rotated := time.Now()
		m.daemon.Rotate()
		var returns []time.Time
		for _, p := range proxies {
			waitLong(b, "the stream has moved", func() bool { return slices.ContainsFunc(p.Streams(), rotated.Before) })
		}
		for _, p := range proxies {
			returns = append(returns, slices.DeleteFunc(p.Streams(), rotated.After)...)
		}
		slices.SortFunc(returns, time.Time.Compare)
		most := 0
		for i, at := range returns {
			end, _ := slices.BinarySearchFunc(returns, at.Add(time.Second), time.Time.Compare)
			most = max(most, end-i)
		}
		b.ReportMetric(float64(len(returns)), "reconnections")
		b.ReportMetric(float64(most), "most-in-a-second")
		b.ReportMetric(returns[len(returns)-1].Sub(rotated).Seconds(), "moved-s")
	}
	b.ReportMetric(0, "ns/op")
}
