package main

import (
	"fmt"
	"strings"
	"time"

	"regkeep/integration/cluster"
)

const expirySettings = `
vault_addr           = %q
vault_role_id_file   = "role-id"
vault_secret_id_file = "secret-id"
fleet_prefix         = "regkeep/fleet"
overlap              = "1s"

token "cleanup" { vault_creds = "consul/creds/cleanup" }

token "node" {
  vault_creds = "consul/creds/node"
  agent_slots = ["agent"]
}

token "web" {
  vault_creds    = "consul/creds/web"
  adopt_services = ["web"]
  token_sink     = "web-token"
}
`

// expiry shows a node that has no long-lived token, beside one without regkeep.
func expiry(r *run) {
	const lease = 8 * time.Second
	c := cluster.Start(r, cluster.Options{Clients: 2})
	agent, vault := c.Agent, c.StartVault()
	settings := c.WriteFile("regkeep.hcl", fmt.Sprintf(expirySettings, vault.URL))
	vault.AddRole("cleanup", c.Init("policy-cleanup", "-config", settings, "-node", agent.Node), lease, lease)
	for _, name := range []string{"node", "web"} {
		vault.AddRole(name, c.Init("policy-token", "-config", settings, "-node", agent.Node, "-name", name), lease, lease)
	}
	roleID, secretID := vault.NewAppRoleWith(c.Init("policy-vault", "-config", settings), time.Hour, time.Hour)
	c.WriteFile("role-id", roleID)
	c.WriteFile("secret-id", secretID)
	reader := c.Mint(c.Init("policy-fleet", "-config", settings))

	fmt.Printf("\nA node on which every token expires (Consul %s)\n", c.Version)
	daemon := agent.StartDaemon("-config", settings)
	daemon.WaitStatus("the agent has its token", func(s cluster.Status) bool { return len(s.Slots) == 1 && c.ReadFile(c.Path("web-token")) != "" })
	c.Revoke(agent.Token)
	first := c.ReadToken(c.Path("web-token"))
	agent.RegisterPassing(first, "web-1", "web-2")
	fmt.Printf("  1. The agent's own token, the cleanup token and web's each live %s. The static one is deleted.\n", lease)

	cluster.Eventually(r, "every token was replaced twice", func() error {
		if revoked := len(daemon.Events("revoke")); revoked < 6 || c.Alive(first) {
			return fmt.Errorf("%d were revoked", revoked)
		}
		return nil
	})
	agent.SetCheck(cluster.CheckID("web-2"), "critical")
	agent.WaitCheck(cluster.CheckID("web-2"), "critical")
	fmt.Println("  2. Six revoked tokens later, web-2 fails its health check:")
	compare(agent, "web-1", "web-2")

	fmt.Println("  3. regkeep fleet sees that node, and one that is not protected:")
	cluster.Eventually(r, "the fleet has the node's summary", func() error {
		result := c.StartRegkeep([]string{"CONSUL_HTTP_TOKEN=" + reader.Secret}, "fleet", "-consul-addr", c.Server().URL, "-config", settings, "-skip", "server-*").Result()
		if !strings.Contains(result.Stdout, "1 ok") {
			return fmt.Errorf("regkeep fleet: %s", result)
		}
		printIndented(result.Stdout)
		return nil
	})
}
