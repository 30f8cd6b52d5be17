//go:build soak

package integration

import (
	"fmt"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

func TestSoakStoppedReplicationIsNamed(t *testing.T) {
	t.Parallel()
	primary := cluster.Start(t, cluster.Options{Config: map[string]string{"server-1": cluster.WANConfig}})
	replication := primary.Mint(`acl = "write"`)
	n := &node{Cluster: primary.StartSecondary(replication), t: t}
	server := n.Agent
	mint := func() cluster.Token { return primary.Mint(cluster.RegistrationPolicy(server.Node)) }
	n.tokenFile = n.WriteFile("token", mint().Secret)
	n.cleanupFile = n.WriteFile("cleanup-token", primary.Mint(cluster.CleanupPolicy(server.Node)).Secret)
	d := n.startDaemon()
	d.WaitHealthy()
	wantNamed := func(words ...string) diagnosis {
		t.Helper()
		d.WaitStatus(fmt.Sprint("status says ", words), func(s cluster.Status) bool {
			return hasProblem(s, "consul-servers", words...)
		})
		found := n.doctor(n.flags()...)
		found.want(t, "problem", "consul-servers", words...)
		return found
	}

	// A daemon that has found replication well asks again only after a minute.
	restart := func() { d.Stop(); d.Start() }

	t.Log("the replication token is deleted")
	primary.Revoke(replication)
	mint() // This ends the queries that the secondary had open.
	next := mint()
	n.setToken(next)
	restart()
	wantNamed("replication from dc1 has stopped", "acl.tokens.replication").never(t, "supply a valid token")
	d.WaitStatus("the new token is not called invalid", func(s cluster.Status) bool {
		return hasProblem(s, "token-unverified", "only dc1 knows it") && !hasProblem(s, "token-invalid")
	})

	t.Log("the remedy works, and outlasts a reload")
	renewed := primary.Mint(`acl = "write"`)
	server.Put("/v1/agent/token/replication", object{"Token": renewed.Secret})
	server.Config = strings.Replace(server.Config, replication.Secret, renewed.Secret, 1)
	server.Reload()
	d.WaitStatus("all is well", func(s cluster.Status) bool {
		return s.Code == 0 && s.Current("registration").Fingerprint == next.Fingerprint()
	})
	n.doctor(n.flags()...).want(t, "ok", "acl-replication", "dc1")

	t.Log("the primary is away")
	primary.Servers[0].Stop()
	restart()
	wantNamed("the primary datacenter cannot be reached", "consul members -wan")
	primary.Servers[0].Start()
	d.WaitHealthy()
}
