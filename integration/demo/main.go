// Command demo plays one token rotation twice on real Consul and Vault servers. Without
// regkeep, audit finds the damage. With it, the catalog stays true. Then the demo
// shows a node on which every token expires.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"regkeep/integration/cluster"
)

// settle is how long the catalog is given to catch up by itself.
const settle = 5 * time.Second

func main() {
	fmt.Println("Starting Consul and Vault on loopback. The first run installs them in .tools.")
	ok := play(func(r *run) { rotation(r, false) }) && play(func(r *run) { rotation(r, true) }) && play(expiry)
	cluster.RemoveBuilds()
	if !ok {
		os.Exit(1)
	}
}

func rotation(r *run, withRegkeep bool) {
	c := cluster.Start(r, cluster.Options{})
	agent, vault := c.Agent, c.StartVault()
	vault.AddRole("web", cluster.RegistrationPolicy(agent.Node), time.Hour, time.Hour)
	old, oldLease := vault.Creds("web")
	tokenFile := c.WriteFile("token", old.Secret)

	if withRegkeep {
		fmt.Printf("\nWith regkeep following the token file (Consul %s)\n", c.Version)
		cleanupFile := c.WriteFile("cleanup-token", c.Mint(cluster.CleanupPolicy(agent.Node)).Secret)
		agent.StartDaemon("-token-file", tokenFile, "-cleanup-token-file", cleanupFile)
	} else {
		fmt.Printf("\nWithout regkeep (Consul %s)\n", c.Version)
	}

	agent.RegisterPassing(old, "web-1", "web-2", "web-3")
	fmt.Println("  1. web-1, web-2 and web-3 register with a Consul token from Vault.")

	next, _ := vault.Creds("web")
	c.WriteFile(tokenFile, next.Secret)
	vault.RevokeLease(oldLease)
	fmt.Println("  2. The token is rotated, and the old one is revoked at once.")

	agent.SetCheck(cluster.CheckID("web-2"), "critical")
	agent.Deregister("web-3")
	fmt.Println("  3. web-2 fails its health check, and web-3 is deregistered.")

	start := time.Now()
	if withRegkeep {
		cluster.Eventually(r, "the catalog is true", func() error {
			return errors.Join(agent.CheckIs(cluster.CheckID("web-2"), "critical"), agent.ServicesAre("web-1", "web-2"))
		})
	} else {
		cluster.Holds(r, settle, "health is frozen", func() error { return agent.CheckIs(cluster.CheckID("web-2"), "passing") })
	}
	if !withRegkeep {
		audit(r, c)
	}
	fmt.Printf("  %.1f s later:\n", time.Since(start).Seconds())
	compare(agent, "web-1", "web-2", "web-3")
}

// audit runs with a token that only reads, and nothing on any node.
func audit(r *run, c *cluster.Cluster) {
	fmt.Println("  4. regkeep audit -ask-agents, from any machine:")
	env := []string{"CONSUL_HTTP_ADDR=" + c.Server().URL, "CONSUL_HTTP_TOKEN=" + c.Mint(c.Init("policy-audit")).Secret}
	result := c.StartRegkeep(env, "audit", "-ask-agents").Result()
	if result.Code != 3 || !strings.Contains(result.Stdout, "1 frozen") {
		r.Fatalf("regkeep audit: %s", result)
	}
	printIndented(result.Stdout)
}

func printIndented(text string) {
	for line := range strings.Lines(text) {
		fmt.Println(strings.TrimRight("     "+line, " \n"))
	}
}

// compare prints what the agent knows of each service beside what the catalog tells clients.
func compare(agent *cluster.Agent, ids ...string) {
	var local map[string]cluster.JSON
	agent.Get("/v1/agent/checks", &local)
	catalog := agent.Catalog()

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "     SERVICE\tAGENT\tCATALOG\tVERDICT")
	for _, id := range ids {
		truth, told := status(local, id), status(catalog.Checks, id)
		verdict := "true"
		switch {
		case truth == gone && told != gone:
			verdict = "orphan: still gets traffic"
		case truth != told:
			verdict = "frozen health: still gets traffic"
		}
		fmt.Fprintf(table, "     %s\t%s\t%s\t%s\n", id, truth, told, verdict)
	}
	table.Flush()
}

const gone = "gone"

func status(checks map[string]cluster.JSON, serviceID string) string {
	if check, ok := checks[cluster.CheckID(serviceID)]; ok {
		return fmt.Sprint(check["Status"])
	}
	return gone
}
