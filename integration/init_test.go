package integration

import (
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestPrintedConfigLeadsFromVault(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	vault := n.StartVault()
	creds := vault.AddRole("web", n.policy, time.Hour, time.Hour)
	login, sink := vault.NewToken(time.Hour, "web"), n.Path(`sink "${x}" %{y} \z`)
	config := n.WriteFile("regkeep.hcl", n.Init("config", "-state-dir", n.Path("state"), "-token-sink", sink,
		"-consul-addr", n.Agent.URL, "-consul-data-dir", n.Agent.DataDir, "-vault-addr", vault.URL, "-vault-creds", creds))
	n.strand("_nomad-client-a")

	n.StartRegkeep(nil, "agent", "-config", config, "-vault-token-file", n.WriteFile("vault-token", login))

	cluster.Eventually(t, "Nomad's entry is on the sink's token", func() error { return n.Agent.AllOn(n.ReadToken(sink)) })
}
