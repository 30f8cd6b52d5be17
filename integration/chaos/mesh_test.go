//go:build soak

package chaos

import (
	"fmt"
	"slices"
	"strings"

	"regkeep/integration/cluster"
	"regkeep/integration/envoy"
)

const xdsPort = "ports { grpc = 18503 }"

// startEnvoys gives the sidecar of each node a client for life, through the gateway. Its owner goes on removing it
// and registering it again.
func (w *world) startEnvoys() {
	for _, n := range w.nodes {
		n.envoy = envoy.Start(w.t, envoy.Bootstrap{
			ID: "mesh-sidecar-proxy", Cluster: "mesh", Token: strings.TrimSpace(w.ReadFile(n.keyFile)),
			Network: "tcp", Address: n.xdsGateway, Delta: w.Version.AtLeast("1.10"),
		})
	}
}

// requireStreams waits until each sidecar that is registered has a stream that the agent has accepted.
func (w *world) requireStreams() {
	for _, n := range w.nodes {
		if n.envoy == nil {
			continue
		}
		status := n.daemon.WaitStatus(fmt.Sprint("the sidecar on ", n.Node, " has a stream"), func(s cluster.Status) bool {
			return !slices.ContainsFunc(s.Proxies, func(p cluster.ProxyStatus) bool { return p.Stream != "key" })
		})
		w.tally[streamsSeen] += len(status.Proxies)
	}
}

const streamsSeen = "streams that came through a round"
