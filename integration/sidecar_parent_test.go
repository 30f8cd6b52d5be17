package integration

import (
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestSidecarThatMovedOnItsOwnGoesWithItsParent(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	// A nested replay would give the sidecar the tags that its parent has since gained.
	for _, id := range []string{"web", "kept"} {
		n.Agent.Register(n.token, object{"Name": id, "Port": 80,
			"Connect": object{"SidecarService": object{"Check": object{"TTL": "1h"}}}})
		n.Agent.Register(n.token, object{"Name": id, "Port": 80, "Tags": []string{"v2"}})
	}
	n.Agent.Register(n.token, object{"Name": "db", "Port": 80})
	n.Agent.Register(n.token, object{"Name": "db-sidecar-proxy", "Kind": "connect-proxy", "Port": 81,
		"Proxy": object{"DestinationServiceName": "db", "DestinationServiceID": "db"}})
	d := n.startDaemon()
	d.WaitReady()
	n.rotate()
	d.WaitPass()
	d.Kill()

	n.Agent.Deregister("web")
	n.Agent.Deregister("db")
	d.Start()

	left := []string{"kept", "kept-sidecar-proxy", "db-sidecar-proxy"} // the last was never nested
	if n.Version.AtLeast("1.8.5") {
		d.WaitEvent("deregister", "web-sidecar-proxy")
		d.WaitHealthy()
	} else { // Its files do not tell the two kinds of proxy apart.
		d.WaitStatus("the sidecar is reported", func(s cluster.Status) bool {
			return s.Code == 3 && strings.Contains(s.Entry("web-sidecar-proxy").Detail, "was deregistered")
		})
		left = append(left, "web-sidecar-proxy")
	}
	n.Agent.WaitServices(left...)
	cluster.Holds(t, time.Second, "the others stay", func() error { return n.Agent.ServicesAre(left...) })
}
