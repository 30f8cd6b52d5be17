package integration

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"regkeep/integration/cluster"
)

// followWithUnits runs a section's commands, and does what each asks of systemd.
func (r *manualReader) followWithUnits(d *cluster.Daemon, script string) {
	r.t.Helper()
	slots := 1
	if r.Version.AtLeast("1.15") {
		slots = 2
	}
	for _, part := range regexp.MustCompile(`(?m)^sudo systemctl re\w+ \S+\n|(?:^(?:[^s\n].*|sudo [^s].*|sudo systemctl daemon.*)\n)+`).FindAllString(script, -1) {
		switch strings.TrimSpace(part) {
		case "sudo systemctl restart regkeep.service":
			if d.Command != nil {
				d.Stop()
			}
			d.Command = r.start("exec regkeep agent -config /etc/regkeep/regkeep.hcl")
			d.WaitStatus("the slots are set", func(s cluster.Status) bool { return len(s.Slots) == slots })
		case "sudo systemctl reload regkeep.service":
			d.Signal(syscall.SIGHUP)
			d.WaitProblem("agent-slot")
		case "sudo systemctl restart consul.service":
			r.agent.Stop()
			dropIn := r.ReadFile(r.path("/etc/systemd/system/consul.service.d/regkeep.conf"))
			r.run(regexp.MustCompile(`ExecStartPre=-(.*)`).FindStringSubmatch(dropIn)[1])
			r.agent.Start()
			r.agent.WaitSynced()
		default:
			r.run(part, r.admin...)
		}
	}
}

func TestManualFromStaticTokensToNone(t *testing.T) {
	startEarly(t, func(t *testing.T) { followToNoStaticToken(t, false) })
}

// This is no subtest: those start last, and a long one would keep the run waiting.
func TestManualFromTheLeadRecipeToNoStaticToken(t *testing.T) {
	t.Parallel()
	followToNoStaticToken(t, true)
}

func followToNoStaticToken(t *testing.T, fromLead bool) {
	const page = byHand
	c := cluster.Start(t, cluster.Options{})
	c.AutoEncrypt()
	n := &namedNode{Cluster: c, t: t}
	r := newManualReader(t, c, c.Agent, startBareVault(c))
	r.follow("permissions.md", "The engine and the login method")
	r.WriteFile(r.path("/etc/regkeep/regkeep.hcl"), "")
	if err := os.Symlink(c.Agent.ConfigDir(), r.path("/etc/consul.d")); err != nil {
		t.Fatal(err)
	}
	staticTokens := func(path string) []cluster.Token {
		agent, web := c.Mint(cluster.AgentPolicy(c.Agent.Node)), c.Mint(`service "web" { policy = "write" }`)
		r.WriteFile(r.path(path), fmt.Sprintf("acl { tokens { agent = %q, %s = %q } }", agent.Secret, n.configuredSlot(), web.Secret))
		return []cluster.Token{agent, web}
	}
	payments := c.Mint(`service_prefix "payments-" { policy = "write" }`)
	static := append(staticTokens("/etc/consul.d/static-tokens.hcl"), payments)
	c.Revoke(c.Agent.Token)
	c.Agent.Token = cluster.Token{}
	agentConfig := c.Agent.Config
	r.WriteFile(r.path("/etc/consul.d/web.hcl"), strings.ReplaceAll(staticService, "static", "web"))
	n.reloadAgent(agentConfig)
	n.register(payments, "payments-api")
	n.register(payments, "payments-db")
	d := c.Agent.NewDaemon()
	d.StateDir = r.path("/var/lib/regkeep")
	sh := func(heading string) []string { return manualBlocks(t, page, heading, "sh") }

	blocks := manualBlocks(t, page, "1. Name the tokens", "hcl")
	r.installProgram("groupadd", "")
	r.installProgram("chown", "")
	if fromLead {
		r.follow("permissions.md", "Policies for a fleet", "Roles and policy", "An AppRole for each node")
		r.run(manualBlocks(t, byHand, "A dry run", "sh")[0])
		d = r.startRecipe(r.recipe("Lead"))
		n.register(r.sinkToken(d), "led")
		blocks[0] = regexp.MustCompile(`cleanup_vault_creds.*`).ReplaceAllString(r.recipe("Lead"), "")
	}
	const older = "Before Consul 1.15"
	onOlder := func(step int) {
		if !c.Version.AtLeast("1.15") {
			r.run(sh(older)[step])
		}
	}
	if !c.Version.AtLeast("1.15") {
		web := manualBlocks(t, page, older, "hcl")[0]
		blocks[1] = regexp.MustCompile(`token "web" \{[^}]*\}`).ReplaceAllString(blocks[1], web)
	}
	onOlder(0)
	settings := strings.Replace(r.substitutions.Replace(strings.Join(blocks, "")),
		`group = "payments"`, fmt.Sprintf(`group = "%d"`, os.Getgid()), 1)
	r.WriteFile(r.path("/etc/regkeep/regkeep.hcl"), settings)
	r.follow(page, "2. Give each a policy and a role")
	r.followWithUnits(d, sh("3. Start regkeep")[0])
	d.WaitStatus("web is declared, if it is to be", func(s cluster.Status) bool {
		return c.Version.AtLeast("1.15") || s.Entry("web").Origin == "declared"
	})
	onOlder(1)
	r.followWithUnits(d, sh("4. Take the static tokens out of Consul's configuration")[0])
	sink := r.path("/var/lib/consul-tokens/payments")
	c.Agent.Register(c.ReadToken(sink), withCheck("payments-api", "payments-api"))
	for _, token := range static {
		r.run(sh("5. Delete the static tokens")[0], append(r.admin, "ACCESSOR="+token.Accessor)...)
	}
	n.flap("payments-api")
	r.run(sh("5. Delete the static tokens")[1])
	n.waitOn("payments-api", c.ReadToken(sink))
	n.waitOn("payments-db", c.ReadToken(sink))
	n.reloadAgent(agentConfig)
	n.flap("web")
	if c.Agent.As("").Do(http.MethodPut, "/v1/agent/service/register", object{"Name": "web", "ID": "x"}, nil) == nil {
		t.Error("a caller without a token can register")
	}
	if fromLead {
		n.waitOn("led", r.sinkToken(d))
		d.WaitHealthy()
		return
	}

	t.Log("the way back")
	staticTokens("/etc/regkeep/static-tokens.hcl.old")
	r.WriteFile(r.path("/etc/regkeep/regkeep.hcl"), regexp.MustCompile(`agent_tokens_file.*|token "(node|web)" \{[^}]*\}`).ReplaceAllString(settings, ""))
	onOlder(2)
	r.followWithUnits(d, sh("The way back")[0])
	d.WaitHealthy()
	d.Stop()
	if leases := append(r.vault.Leases("client-1-node"), r.vault.Leases("client-1-web")...); len(leases) > 0 {
		t.Errorf("these leases are left: %v", leases)
	}
	c.Agent.Stop()
	c.Agent.Start()
	c.Agent.WaitSynced()
	n.flap("web")
}
