package integration

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestOneSettingsFileGivesEachNodeOnlyItsOwnTokens(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{})
	vault, node := c.StartVault(), c.Agent.Node
	config, sink := c.Path("regkeep.hcl"), c.Path("sinks", "payments")
	c.WriteFile("sinks/README", "")
	c.WriteFile("config.d/payments.hcl", fmt.Sprintf(`token "payments" {
  vault_creds    = "consul/creds/payments"
  adopt_services = ["payments-*"]
  token_sink     = %q
}`, sink))
	login := c.WriteFile("login", vault.Credential()) // it may read every node's roles
	writeFor := func(name string) {
		c.WriteFile(config, fmt.Sprintf(`node_name = %q
config_dir       = "config.d"
vault_addr       = %q
vault_token_file = %q
token "cleanup" { vault_creds = "consul/creds/cleanup-{node}" }`, name, vault.URL, login))
	}
	for _, name := range []string{node, "other"} {
		writeFor(name)
		vault.AddRole("cleanup-"+name, c.Init("policy-cleanup", "-config", config), time.Hour, time.Hour)
	}
	vault.AddRole("payments", c.Init("policy-token", "-config", config, "-name", "payments"), time.Hour, time.Hour)

	d := c.Agent.NewDaemon("-config", config)
	d.Start()
	bothNames := fmt.Sprintf(`for the node "other", but the Consul agent is %q`, node)
	d.WaitStatus("it gives both names", func(s cluster.Status) bool {
		return strings.Contains(problemText(s, "config"), bothNames)
	})
	if c.ReadFile(sink) != "" {
		t.Error("a token was handed on under another node's name")
	}
	onNode := []string{"-config", config, "-consul-addr", c.Agent.URL, "-consul-data-dir", c.Agent.DataDir}
	if doctor := d.Run("doctor", onNode...); doctor.Code != 3 || !strings.Contains(unwrapped(doctor.Stdout), bothNames) {
		t.Errorf("doctor: %s", doctor)
	}
	everyAgent := c.WriteFile("every-agent", c.Root) // such a token gets the agent's own answer
	cleanup := d.Run("cleanup", "-node-name", "other", "-consul-addr", c.Agent.URL, "-token-file", everyAgent, "-apply")
	if cleanup.Code == 0 || !strings.Contains(cleanup.Stderr, bothNames) {
		t.Errorf("cleanup: %s", cleanup)
	}

	writeFor(node)
	d.Signal(syscall.SIGHUP)
	d.WaitHealthy()
	cluster.Eventually(t, "the sink has a token", func() error { _, err := os.Stat(sink); return err })
	c.Agent.Register(c.ReadToken(sink), withCheck("payments-api", "payments-api"))

	c.WriteFile("config.d/thief.hcl", `token "thief" { vault_creds = "consul/creds/cleanup-other" }`)
	d.Stop()
	d.Start()
	wantMentions(t, problemText(d.WaitProblem("config"), "config"), "thief.hcl:1", "last good ones")
	d.WaitReady()
	d.Rotate()
	c.Agent.WaitAllOn(c.ReadToken(sink))
}
