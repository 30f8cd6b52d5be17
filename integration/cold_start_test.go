package integration

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// slotToken returns the token that the tokens file has for a slot.
func (n *namedNode) slotToken(slot string) cluster.Token {
	n.t.Helper()
	var token cluster.Token
	cluster.Eventually(n.t, "the tokens file has the slot "+slot, func() error {
		var file struct {
			ACL struct{ Tokens map[string]string }
		}
		if err := json.Unmarshal([]byte(n.ReadFile(n.tokensFile())), &file); err != nil {
			return err
		}
		return n.Server().As(file.ACL.Tokens[slot]).Do(http.MethodGet, "/v1/acl/token/self", nil, &token)
	})
	n.Secret("the token of a slot", token.Secret)
	return token
}

func TestTokensAreKeptGoodWhileTheAgentIsDown(t *testing.T) {
	t.Parallel()
	n := startWholeNode(t, time.Hour, true)
	d := n.daemon

	t.Log("the agent's token is deleted in Consul while the node is off")
	n.Agent.Stop()
	d.Stop()
	n.Revoke(n.slotToken("agent"))
	d.Start()
	if result := d.Run("wait"); result.Code != 0 {
		t.Fatalf("regkeep wait: %s", result)
	}
	beforeRotation := n.slotToken("agent")

	t.Log("rotate works, but revokes nothing that the agent's entries may be on")
	d.Rotate("-name", "node")
	if n.slotToken("agent") == beforeRotation {
		t.Error("the tokens file has the old token")
	}
	red := n.sink(d, "red")
	if result := d.Run("rotate", "-name", "red", "-revoke-now"); result.Code != 1 || !strings.Contains(result.Stderr, "is down") || !n.Alive(red) {
		t.Errorf("rotate -revoke-now: %s", result)
	}

	t.Log("a name that is added gets its token, and a sink that a reboot has wiped gets its own")
	d.Stop()
	if err := os.Remove(n.Path("blue.sink")); err != nil {
		t.Fatal(err)
	}
	n.addTeam("green", time.Hour, "")
	n.provision(time.Hour)
	d.Start()
	for _, team := range []string{"green", "blue"} {
		if !n.Alive(n.sink(d, team)) {
			t.Errorf("the sink of %s has a dead token", team)
		}
	}

	n.Agent.Start()
	n.Agent.WaitSynced()
	n.exercise()
	d.WaitHealthy()
}

func TestANodeKeepsItsLeasesThroughAStartWithBadSettings(t *testing.T) {
	t.Parallel()
	n := newNamedNode(t)
	ca := n.NewCA()
	n.flat = fmt.Sprintf("nomad_addr = %q\nnomad_ca_file = %q\n", "https://"+n.ClaimHost()+":1", ca.File)
	n.add("cleanup", time.Hour, "")
	n.addTeam("red", time.Hour, "")
	d := n.start()
	n.register(n.sink(d, "red"), "red-api")
	restartAndRotate := func() cluster.Status {
		t.Helper()
		d.Stop()
		d.Start()
		d.WaitReady()
		d.Rotate("-name", "red")
		n.waitOn("red-api", n.sink(d, "red"))
		return d.WaitReady()
	}

	t.Log("a TLS file is missing")
	if err := os.Rename(ca.File, ca.File+".away"); err != nil {
		t.Fatal(err)
	}
	if status := restartAndRotate(); hasProblem(status, "config") {
		t.Errorf("the problems are %v", status.Problems)
	}
	if err := os.Rename(ca.File+".away", ca.File); err != nil {
		t.Fatal(err)
	}

	t.Log("the address of -http is taken for a while")
	taken, err := net.Listen("tcp", n.ClaimHost()+":0")
	if err != nil {
		t.Fatal(err)
	}
	d.Flags = append(d.Flags, "-http", taken.Addr().String())
	wantMentions(t, problemText(restartAndRotate(), "config"), "-http", "in use")
	_ = taken.Close()
	d.WaitStatus("it listens", func(s cluster.Status) bool { return !hasProblem(s, "config") })

	good := n.ReadFile(n.config)
	for _, bad := range []struct{ text, cause string }{
		{"overlapp = \"1m\"\n" + good, "overlapp"},
		{"# managed by ansible\n", "no token a source"},
		{strings.ReplaceAll(good, n.vault.URL, "http://"+n.ClaimHost()+":1"), "check vault_addr"},
	} {
		t.Log("the file is wrong:", bad.cause)
		n.WriteFile(n.config, bad.text)
		d.Signal(syscall.SIGHUP)
		d.WaitStatus("the reload is refused", func(s cluster.Status) bool { return strings.Contains(problemText(s, "config"), bad.cause) })
		wantMentions(t, problemText(restartAndRotate(), "config"), bad.cause, "last good ones")
	}
	n.reload(d)
	d.WaitStatus("the mended file is in force", func(s cluster.Status) bool { return s.Ready && !hasProblem(s, "config") })
}

func TestTheReplicationTokenIsReplacedInASecondaryDatacenter(t *testing.T) {
	t.Parallel()
	primary := cluster.Start(t, cluster.Options{Config: map[string]string{"server-1": cluster.WANConfig}})
	vault, static := primary.StartVault(), primary.Mint(`acl = "write"`)
	secondary := primary.StartSecondary(static)
	n := &namedNode{Cluster: secondary, t: t, vault: vault, config: primary.Path("regkeep.hcl")}
	n.add("cleanup", time.Hour, "")
	n.add("replication", 6*time.Second, `agent_slots = ["replication"]`)
	d := n.start()
	d.WaitStatus("the slot is set", func(s cluster.Status) bool { return len(s.Slots) == 1 })
	primary.Revoke(static)

	d.Stop()
	cluster.Eventually(t, "the leases have ended", func() error {
		if leases := vault.Leases("replication"); len(leases) > 0 {
			return fmt.Errorf("there are %v", leases)
		}
		return nil
	})
	// Each of these ends a query that the secondary had open with its old token.
	primary.Mint(`key "first" { policy = "read" }`)
	news := primary.Mint(`key "second" { policy = "read" }`)
	if secondary.Alive(news) {
		t.Fatal("the secondary replicates without a living token")
	}
	d.Start()

	cluster.Eventually(t, "the secondary replicates again", func() error {
		return secondary.Agent.As(news.Secret).Do(http.MethodGet, "/v1/acl/token/self", nil, nil)
	})
}
