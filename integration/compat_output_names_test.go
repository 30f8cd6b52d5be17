package integration

import (
	"fmt"
	"slices"
	"time"

	"regkeep/integration/cluster"
)

// withNames notes what programs can read of a daemon with token blocks, and of fleet, wait, evict and undo.
func (o *outputRig) withNames() {
	o.vault.AddRole("team", o.policy, time.Hour, time.Hour)
	o.vault.AddRole("svc-web", o.policy, time.Hour, time.Hour)
	agentToken := o.Mint(cluster.BlindCleanupPolicy(o.Agent.Node))
	cleanup := o.Mint(o.Init("policy-cleanup", "-agent-slots", "-fleet-prefix", fleetPrefix))
	config := o.WriteFile("names.hcl", fmt.Sprintf(`
vault_addr        = %q
vault_token_file  = %q
agent_tokens_file = %q
fleet_prefix      = %q
overlap           = "0s"
token "cleanup" { token_file = %q }
token "node" {
  token_file  = %q
  agent_slots = ["agent"]
}
token "team" {
  vault_creds = "consul/creds/team"
  token_sink  = %q
}
token "services" {
  vault_creds    = "consul/creds/svc-{service}"
  adopt_services = ["web"]
}`, o.vault.URL, o.WriteFile("names-login", o.vault.NewToken(time.Hour, "team", "svc-web")), o.Path("tokens.json"),
		fleetPrefix,
		o.WriteFile("names-cleanup", cleanup.Secret), o.WriteFile("names-node", agentToken.Secret),
		o.Path("team.sink")))

	for _, id := range []string{"api", "frozen", "legacy", "web-1"} {
		o.Agent.Deregister(id)
	}
	o.strand("rescued")
	o.Agent.SetCheck(cluster.CheckID("rescued"), "critical")
	o.plantOrphan("removed")
	d := o.Agent.StartDaemon("-config", config, "-http", o.httpAddr, "-grace", "10ms")
	leaked := o.Mint(o.policy)
	o.Agent.Register(leaked, withCheck("leaked", "other"))
	d.WaitEvent("delete", "removed")
	d.WaitStatus("the names are at work", func(s cluster.Status) bool {
		return len(s.Slots) == 1 && s.Entry("rescued").Token == s.Current("services/web").Fingerprint &&
			s.Entry("leaked").Accessor != ""
	})
	o.fieldsOf("status", d.Run("status", "-json"))
	o.pages("with named tokens")
	o.command("wait", "when the tokens live", d.Run("wait", "-json"))
	o.command("rotate", "-name", d.Run("rotate", "-json", "-name", "team", "-revoke-now"))
	o.command("rotate", "with an unknown -name", d.Run("rotate", "-name", "other"))
	o.observeFleet(leaked)

	o.command("evict", "when an entry stays", d.Run("evict", "-json", "-accessor", leaked.Accessor))
	o.fieldsOf("evict", d.Run("evict", "-json", "-accessor", leaked.Accessor, "-to", "team"))
	o.command("undo", "without an ID", d.Run("undo", "-json"))
	o.command("undo", "with an unknown ID", d.Run("undo", "never"))
	o.fieldsOf("undo", d.Run("undo", "-json", "removed"))
	o.fieldsOf("log", d.Run("log", "-json"))
	d.Stop()
}

// fieldsOf notes a command's JSON, where its exit code is not the point.
func (o *outputRig) fieldsOf(name string, result cluster.Result) {
	o.t.Helper()
	o.seen.addJSON(o.t, name, result.Stdout)
}

func (o *outputRig) observeFleet(leaked cluster.Token) {
	site := &fleetSite{o.Cluster, o.t, o.Mint(o.Init("policy-fleet", "-fleet-prefix", fleetPrefix))}
	cluster.Eventually(o.t, "the summary is well, and has the four names' tokens and the leaked one", func() error {
		report := site.fleet("-accessor", leaked.Accessor)
		if !slices.ContainsFunc(report.Nodes, func(n fleetNode) bool { return n.State == "ok" && len(n.Tokens) >= 5 }) {
			return fmt.Errorf("regkeep fleet: %s", report.Result)
		}
		return nil
	})
	o.command("fleet", "with a node that has no daemon", site.run(site.reader, "-json"))
	o.fieldsOf("fleet", site.run(site.reader, "-json", "-accessor", leaked.Accessor))
	o.command("fleet", "without the right to read", site.run(o.token))
}
