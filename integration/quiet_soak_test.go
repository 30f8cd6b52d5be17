//go:build soak

package integration

import (
	"slices"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// regkeep asks the servers about one token every 40 s, and its own take turns with
// foreign ones. No answer that says "alive" may lead to a write.
func TestSoakQuietThroughTokenProbes(t *testing.T) {
	t.Parallel()
	const probeEvery = 40 * time.Second
	n := newNode(t)
	d := n.startAndRotate()
	foreign := n.Mint(n.policy)
	n.Agent.RegisterPassing(foreign, "theirs")
	probes := func() int {
		return len(slices.DeleteFunc(d.Consul.Requests("/v1/acl/token/self"), func(r cluster.Request) bool {
			return r.Header.Get("X-Consul-Token") != foreign.Secret
		}))
	}
	d.WaitStatus("regkeep has seen the foreign token, and asked about it once", func(s cluster.Status) bool {
		return s.Entry("theirs").Token == foreign.Fingerprint() && probes() > 0
	})
	quiet, first := n.watchForWrites(d), probes()

	// Two probes take four turns. The fifth and sixth are for a slow machine.
	deadline := time.Now().Add(6 * probeEvery)
	for probes() < first+2 {
		if time.Now().After(deadline) {
			t.Fatalf("the foreign token had %d routine probes in %s, want 2", probes()-first, 6*probeEvery)
		}
		cluster.Holds(t, aWhile, "nothing is written", quiet)
	}
	cluster.Holds(t, aWhile, "nothing is written after the last probe", quiet)
	d.WaitHealthy()
}
