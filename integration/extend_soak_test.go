//go:build soak

package integration

import (
	"fmt"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestSoakManyWorkloadsThatStartAtOnceAreAllExtended(t *testing.T) {
	t.Parallel()
	const count = 500
	n := newServiceNode(t, "extend_workloads = true")
	n.flat += fmt.Sprintf("nomad_addr = %q\n", n.ClaimHost()+":14646")
	n.makeRoles(serviceFlags("web"))
	d := n.startDaemon()
	d.WaitReady()
	var all []workload
	for i := range count {
		all = append(all, workload{fmt.Sprint("web-", i), n.MintForService("web", time.Minute)})
	}
	for _, w := range all {
		n.Agent.Register(w.token, withCheck(w.id, "web"))
	}

	last := all[count-1]
	waitLong(t, "the tokens have expired", func() bool { return !n.Alive(last.token) })

	cluster.Eventually(t, "every token is extended", func() error {
		refused := 0
		for _, w := range all {
			if w.tryBeat(n.viaGateway(w.token), "passing") != nil {
				refused++
			}
		}
		if refused > 0 {
			return fmt.Errorf("%d of %d are refused", refused, count)
		}
		return nil
	})
}
