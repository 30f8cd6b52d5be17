package integration

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

const persistence = "acl { enable_token_persistence = true }\n"

// wholeNode is a node without a static token: every one lives 12 s.
type wholeNode struct {
	*namedNode
	daemon *cluster.Daemon
	// agentConfig is what the agent's reloads keep.
	agentConfig string
}

func wholeNodeServices() []string { return []string{"red-api", "blue-api", "static"} }

func startWholeNode(t *testing.T, ttl time.Duration, autoEncrypt bool) *wholeNode {
	t.Helper()
	n := &wholeNode{namedNode: newNamedNode(t)}
	if autoEncrypt {
		n.AutoEncrypt()
	}
	n.useTokensFile()
	n.addAgentTokens(ttl)
	n.addTeam("red", ttl, "")
	n.addTeam("blue", ttl, "")
	n.provision(ttl * 5 / 4) // The login is renewed for longer, but ends soon after regkeep has.
	n.daemon = n.Agent.StartDaemon("-config", n.config)
	n.dropStaticToken(n.daemon)
	n.agentConfig = n.Agent.Config + staticService
	n.reloadAgent(n.agentConfig)
	for _, team := range []string{"red", "blue"} {
		n.register(n.sink(n.daemon, team), team+"-api")
	}
	n.Agent.WaitServices(wholeNodeServices()...)
	return n
}

func (n *wholeNode) restartAgent(extra string, down time.Duration) {
	n.t.Helper()
	n.Agent.Stop()
	<-time.After(down)
	n.Agent.Config = n.agentConfig + extra
	n.Agent.Start()
	n.Agent.WaitSynced()
}

// events lists what a node goes through.
func (n *wholeNode) events(down time.Duration) []func() {
	return []func(){
		func() { n.reloadAndSync(n.agentConfig) },
		func() { n.restartAgent(persistence, down) },
		func() { n.reloadAndSync(n.agentConfig + persistence) },
		func() { n.restartAgent(persistence, down) },
		func() { n.restartAgent("", down) },
		func() {
			n.daemon.Kill()
			<-time.After(down)
			n.daemon.Start()
			n.daemon.WaitReady()
		},
	}
}

// exercise changes each service's health, has one come and go, and returns the longest that health took.
func (n *wholeNode) exercise() (slowest time.Duration) {
	n.t.Helper()
	for _, id := range wholeNodeServices() {
		slowest = max(slowest, n.flap(id))
	}
	cluster.Eventually(n.t, "a service is registered under the sink's token", func() error {
		return n.Agent.As(n.ReadToken(n.Path("red.sink")).Secret).Do(http.MethodPut, "/v1/agent/service/register", withCheck("red-job", "red-job"), nil)
	})
	n.Agent.WaitCheck(cluster.CheckID("red-job"), "passing")
	n.Agent.Deregister("red-job")
	n.Agent.WaitServices(wholeNodeServices()...)
	return slowest
}

// TestSoakNodeWithoutAStaticToken is the same for five minutes, and times it.
func TestNodeWithoutAStaticToken(t *testing.T) {
	t.Parallel()
	n := startWholeNode(t, 12*time.Second, false)
	for _, event := range n.events(time.Second) {
		event()
		n.exercise()
	}
	// All that can take less than one token's life.
	before := n.daemon.WaitHealthy()
	n.daemon.WaitStatus("every token has been replaced and let go", func(s cluster.Status) bool {
		return !slices.ContainsFunc(s.Tokens, func(token cluster.TokenStatus) bool {
			return token.Fingerprint == before.Current(token.Role).Fingerprint
		})
	})
	n.exercise()
	n.waitSettled(n.daemon)
	if moved := n.daemon.Events("move"); slices.ContainsFunc(moved, func(e cluster.Event) bool { return e.ID == "static" }) || len(moved) == 0 {
		t.Errorf("the history has the moves %+v", moved)
	}
}

func TestColdStartWithAutoEncrypt(t *testing.T) {
	t.Parallel()
	n := startWholeNode(t, 8*time.Second, true)
	d := n.daemon
	boot := func() {
		t.Helper()
		if result := d.Run("wait", "-timeout", "50s"); result.Code != 0 {
			t.Fatalf("regkeep wait: %s", result)
		}
		n.Agent.Start()
		n.Agent.WaitSynced()
		n.exercise()
		n.waitSettled(d)
	}

	t.Log("both are stopped for longer than every lease")
	n.Agent.Stop()
	d.Stop()
	cluster.Eventually(t, "every lease has ended", func() error {
		for _, b := range n.blocks {
			if leases := n.vault.Leases(b.name); len(leases) > 0 {
				return fmt.Errorf("there are %v", leases)
			}
		}
		return nil
	})
	n.Agent.Launch()
	cluster.Holds(t, 2*time.Second, "the agent does not open its API by itself", func() error {
		if n.Agent.Do(http.MethodGet, "/v1/status/leader", nil, nil) == nil {
			return fmt.Errorf("%s answers", n.Agent.Node)
		}
		return nil
	})
	n.Agent.Stop()
	n.vault.Seal()
	d.Start()
	if result := d.Run("wait", "-timeout", "1s"); result.Code != 1 {
		t.Errorf("regkeep wait without Vault: %s", result)
	}
	n.vault.Unseal()
	boot()
}

func TestWaitSeesARevokedLeaseAndALostFile(t *testing.T) {
	t.Parallel()
	n := startWholeNode(t, time.Hour, true)
	d := n.daemon
	n.doctor(d).wantCode(t, 0)
	n.doctor(d, "-agent-tokens-file=").want(t, "problem", "cold-start", "auto_encrypt")

	for _, harm := range []func(){
		func() { n.vault.RevokeLease(n.vault.Leases("node")[0]) },
		func() { _ = os.Remove(n.tokensFile()) },
	} {
		n.Agent.Stop()
		harm()
		if result := d.Run("wait"); result.Code != 0 {
			t.Fatalf("regkeep wait: %s", result)
		}
		n.Agent.Start()
		n.Agent.WaitSynced()
	}

	n.restartAgent(persistence, 0)
	n.doctor(d).want(t, "problem", "cold-start", "enable_token_persistence")
}

func TestANodeBootsFromItsVaultLoginAlone(t *testing.T) {
	t.Parallel()
	n := newNamedNode(t)
	n.AutoEncrypt()
	n.Agent.Wipe()
	n.Revoke(n.Agent.Token)
	n.Agent.Token, n.Agent.Config = cluster.Token{}, n.Agent.Config+staticService
	n.useTokensFile()
	n.addAgentTokens(time.Hour)
	n.provision(time.Hour)
	d := n.Agent.NewDaemon("-config", n.config)
	waiting := n.StartRegkeep(nil, "wait", "-state-dir", d.StateDir)

	d.Start()

	if result := waiting.Result(); result.Code != 0 {
		t.Fatalf("regkeep wait: %s", result)
	}
	n.Agent.Start()
	n.Agent.WaitSynced()
	n.Agent.WaitCheck("static-ttl", "passing")
	d.WaitHealthy()
	if text := n.ReadFile(n.tokensFile()); !strings.Contains(text, n.configuredSlot()) {
		t.Errorf("the tokens file lacks the slot %s", n.configuredSlot())
	}
}

func TestASlotIsASink(t *testing.T) {
	t.Parallel()
	n := newNamedNode(t)
	n.flat = "overlap = \"0s\"\n"
	n.addAgentTokens(time.Hour)
	d := n.start()
	n.dropStaticToken(d)

	t.Log("without the file or persistence, the slots come back after a reload")
	n.reloadAndSync(staticService)
	n.Agent.WaitCheck("static-ttl", "passing")
	found := n.doctor(d)
	found.want(t, "warning", "agent-slot", "every 5 s")
	if n.configuredSlot() == "default" {
		found.want(t, "warning", "agent-slot", "every caller")
	}

	t.Log("the configured service follows its slot without regkeep")
	d.Rotate("-revoke-now")
	d.Signal(syscall.SIGSTOP)
	n.flap("static")
	d.Signal(syscall.SIGCONT)

	t.Log("the old token lives until the slot has the new one")
	d.Consul.Answer("/v1/agent/token/", http.StatusInternalServerError, "no")
	d.Rotate("-name", "node")
	d.WaitProblem("token-sink")
	leasesOfNode := func(want int) func() error {
		return func() error {
			if leases := n.vault.Leases("node"); len(leases) != want {
				return fmt.Errorf("node has the leases %v, want %d", leases, want)
			}
			return nil
		}
	}
	cluster.Holds(t, 2*time.Second, "both leases live", leasesOfNode(2))

	t.Log("regkeep mends what the agent cannot write")
	n.Agent.Put("/v1/agent/token/"+n.configuredSlot(), object{"Token": cluster.UUID()})
	n.Agent.SetCheck("static-ttl", "critical")
	d.WaitEvent("repair", "static")
	n.Agent.WaitCheck("static-ttl", "critical")
	d.Consul.Heal()
	cluster.Eventually(t, "the old lease is revoked", leasesOfNode(1))

	t.Log("a token that leaves the settings stays alive in its slot until it is forced out")
	n.remove("node")
	n.reload(d)
	d.WaitProblem("agent-slot")
	if result := d.Run("rotate", "-name", "node", "-revoke-now"); result.Code != 1 {
		t.Errorf("rotate -revoke-now: %s", result)
	}
	cluster.Holds(t, 2*time.Second, "its lease lives", leasesOfNode(1))
	d.Rotate("-name", "node", "-revoke-now", "-force")
	cluster.Eventually(t, "its lease is revoked", leasesOfNode(0))
	d.WaitHealthy()
}

// No tested version has the slot dns.
func TestASlotThatTheAgentLacksIsNamedAndKeptOutOfItsConfiguration(t *testing.T) {
	t.Parallel()
	n := newNamedNode(t)
	if n.Version.AtLeast("1.17") {
		t.Skip("this Consul has every slot")
	}
	n.useTokensFile()
	n.add("cleanup", time.Hour, "")
	n.add("node", time.Hour, `agent_slots = ["agent", "dns"]`)
	d := n.start()

	status := d.WaitProblem("token-sink")

	if problem := status.Problems[0]; problem.Role != "node" || !strings.Contains(problem.Message, `"dns" came with Consul 1.17`) || len(status.Slots) != 1 {
		t.Errorf("status is %+v", status)
	}
	n.reloadAgent("") // It would refuse a file with that slot.
	n.doctor(d).want(t, "problem", "agent-slot", "came with Consul 1.17")
}
