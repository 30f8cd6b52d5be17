package integration

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

const manualReadOnlyPolicy = `
service_prefix "" { policy = "read" }
node_prefix "" { policy = "read" }
agent_prefix "" { policy = "read" }`

func TestManualProtectsANodeByHand(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{})
	r := newManualReader(t, c, c.Agent, startBareVault(c))
	const page = byHand

	doctor := r.start(manualBlocks(t, page, "See whether you have the problem", "sh")[0], "CONSUL_HTTP_TOKEN="+c.Mint(manualReadOnlyPolicy).Secret).Result()
	if doctor.Code != 3 || !strings.Contains(doctor.Stdout, "permission") {
		t.Errorf("doctor with a read-only token: %s", doctor)
	}
	r.follow(page, "Make the two tokens")
	r.follow("../CHANGELOG.md", "Print the registration policy again")
	r.setUpFleet()
	r.follow("permissions.md", "An AppRole for each node")
	r.followWithDaemon("A dry run").Stop()

	tokenFile := r.path("/etc/regkeep/consul-token")
	first := c.ReadToken(tokenFile)
	c.Agent.RegisterPassing(first, "web-1")

	t.Log("Follow")
	d := r.startRecipe(r.recipe("Follow"))
	next := c.Mint(cluster.RegistrationPolicy(c.Agent.Node))
	c.WriteFile(tokenFile, next.Secret)
	r.follow(page, "Watch it")
	c.Agent.WaitAllOn(next)
	d.Stop()

	t.Log("Lead")
	d = r.startRecipe(r.recipe("Lead"))
	r.follow(page, "Watch it")
	leased := r.sinkToken(d)
	c.Agent.WaitAllOn(leased)
	d.WaitHealthy()
	for _, lasting := range []cluster.Token{first, next, c.ReadToken(r.path("/etc/regkeep/cleanup-token"))} {
		c.Server().As(lasting.Secret).Get("/v1/acl/token/self", &lasting)
		c.Revoke(lasting)
	}
	d.Stop()

	t.Log("Gateway")
	r.follow("gateway.md", "Set-up")
	d = r.startRecipe(regexp.MustCompile(`(?m)^token_sink .*\n`).ReplaceAllString(r.recipe("Lead"), "") + r.recipe("Gateway"))
	nomad := c.StartNomad(cluster.NomadOptions{ConsulAddr: r.gateway, ConsulToken: c.ReadToken(r.path("/etc/regkeep/gateway-key")).Secret, ACLs: true})
	r.follow("security.md", "Replacing a leaked token")
	r.WaitRevoked(leased)
	nomad.RunJob(cluster.ServiceJob("api"))
	waitPassingInstances(t, c, "api", 1)
	c.Agent.SetCheck(cluster.CheckID("web-1"), "critical")
	c.Agent.WaitCheck(cluster.CheckID("web-1"), "critical")
	d.WaitHealthy()

	t.Log("Nomad's policy")
	r.admin = append(r.admin, "NOMAD_ADDR="+nomad.URL, "NOMAD_TOKEN="+nomad.Credential())
	created := r.run(manualBlocks(t, "permissions.md", "Nomad", "sh")[0], r.admin...).Stdout
	secret := regexp.MustCompile(`Secret ID += (\S+)`).FindStringSubmatch(created)
	if secret == nil {
		t.Fatalf("no Nomad token in:\n%s", created)
	}
	r.run("regkeep doctor -config /etc/regkeep/regkeep.hcl", "NOMAD_ADDR="+nomad.URL, "NOMAD_TOKEN="+secret[1])
}

// waitPassingInstances waits until the catalog has so many instances of a service, and all pass.
func waitPassingInstances(t *testing.T, c *cluster.Cluster, service string, want int) {
	t.Helper()
	cluster.Eventually(t, fmt.Sprintf("%s has %d passing instances", service, want), func() error {
		var all, passing []struct{ Checks []object }
		c.Server().Get("/v1/health/service/"+service, &all)
		c.Server().Get("/v1/health/service/"+service+"?passing", &passing)
		// One check is the node's.
		if len(all) != want || len(passing) != want || want > 0 && len(passing[0].Checks) < 2 {
			return fmt.Errorf("it has %v", all)
		}
		return nil
	})
}

func TestManualCutsOffOneNodeAndNoOther(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{Clients: 2})
	vault := startBareVault(c)
	lost, other := newManualReader(t, c, c.Clients[0], vault), newManualReader(t, c, c.Clients[1], vault)
	startLead := func(r *manualReader) (*cluster.Daemon, cluster.Token) {
		r.follow("permissions.md", "An AppRole for each node")
		r.run(manualBlocks(t, byHand, "A dry run", "sh")[0])
		d := r.startRecipe(r.recipe("Lead"))
		token := r.sinkToken(d)
		r.agent.RegisterPassing(token, "web-1")
		return d, token
	}
	logIn := func(r *manualReader, secretID string) error {
		return vault.As("").Do(http.MethodPut, "/v1/auth/approle/login", object{"role_id": c.ReadFile(r.path("/etc/regkeep/role-id")), "secret_id": secretID}, nil)
	}
	secretID := func(r *manualReader) string { return c.ReadFile(r.path("/etc/regkeep/secret-id")) }
	const overLockoutThreshold = 6
	lost.setUpFleet()
	lostDaemon, lostToken := startLead(lost)
	otherDaemon, otherToken := startLead(other)

	lost.follow("security.md", "Cutting a node off")

	lost.WaitRevoked(lostToken)
	lost.agent.SetCheck(cluster.CheckID("web-1"), "critical") // The drift makes regkeep ask about its token.
	lostDaemon.WaitProblem("vault")
	for range overLockoutThreshold {
		if logIn(lost, secretID(lost)) == nil {
			t.Fatal("the node that was cut off can log in")
		}
	}
	cluster.Eventually(t, "only the other node has leases", func() error {
		if leases := append(vault.Leases("regkeep"), vault.Leases("regkeep-cleanup")...); len(leases) != 2 {
			return fmt.Errorf("there are %v", leases)
		}
		return nil
	})
	if err := logIn(other, secretID(other)); err != nil || !c.Alive(otherToken) {
		t.Errorf("the other node lost its token or its login: %v", err)
	}
	otherDaemon.Rotate()
	otherDaemon.WaitHealthy()

	t.Log("its service is removed")
	remover := c.Mint(cluster.NodeChecksPolicy(lost.agent.Node))
	lost.run(manualBlocks(t, "security.md", "Cutting a service off", "sh")[0], "CONSUL_HTTP_TOKEN="+remover.Secret)
	lost.agent.WaitServices()
	other.agent.WaitServices("web-1")

	t.Log("a locked role is unlocked")
	for range overLockoutThreshold {
		_ = logIn(other, cluster.UUID()) // The lock is checked below.
	}
	if logIn(other, secretID(other)) == nil {
		t.Fatal("refused logins do not lock the role, as the manual says they do")
	}
	other.follow("permissions.md", "A locked role")
	if err := logIn(other, secretID(other)); err != nil {
		t.Errorf("the role is still locked: %v", err)
	}
}
