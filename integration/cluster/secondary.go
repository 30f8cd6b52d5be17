package cluster

import "fmt"

// WANConfig opens the WAN port of a server. A cluster needs it for [Cluster.StartSecondary].
const WANConfig = "ports { serf_wan = 18302 }\n"

// StartSecondary starts the datacenter dc2, which replicates this one's ACL tokens. It has one
// server, which is also its Agent. That replicates with the token given, which needs acl:write.
func (c *Cluster) StartSecondary(replication Token) *Cluster {
	c.t.Helper()
	secondary := &Cluster{Sandbox: c.Sandbox, Root: c.Root, Version: c.Version}
	server := secondary.newAgent("secondary-1", Options{})
	server.Token.Secret = c.Root
	server.Config = WANConfig + fmt.Sprintf(`
datacenter         = "dc2"
retry_join_wan     = ["%s:18302"]
retry_interval_wan = "500ms"
connect { enabled = false }
acl {
  enable_token_replication = true
  tokens { replication = %q }
}
`, c.Server().Host, replication.Secret)
	secondary.Servers, secondary.Agent = []*Agent{server}, server
	server.Start()
	secondary.WaitForLeader()
	return secondary
}
