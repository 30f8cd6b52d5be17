package integration

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// never fails if a finding says any of the words.
func (d diagnosis) never(t *testing.T, words ...string) {
	t.Helper()
	for _, word := range words {
		if strings.Contains(fmt.Sprint(d.Findings), word) {
			t.Errorf("doctor says %q: %+v", word, d.Findings)
		}
	}
}

func (d diagnosis) wantNoOK(t *testing.T, check string) {
	t.Helper()
	if slices.ContainsFunc(d.Findings, func(f finding) bool { return f.Level == "ok" && f.Check == check }) {
		t.Errorf("doctor vouches for %s: %+v", check, d.Findings)
	}
}

// wantNeverSaid fails if one of the daemon's problems says the words.
func wantNeverSaid(t *testing.T, status cluster.Status, words string) {
	t.Helper()
	if strings.Contains(fmt.Sprint(status.Problems), words) {
		t.Errorf("status says %q: %+v", words, status.Problems)
	}
}

func TestDoctorAndWaitVouchOnlyForWhatTheyTried(t *testing.T) {
	t.Parallel()
	n := newNamedNode(t)
	n.useTokensFile()
	n.add("cleanup", time.Hour, "")
	n.add("node", time.Hour, `agent_slots = ["agent"]`)
	d := n.start()
	d.WaitHealthy()
	// With no daemon's login to stand in for the secret ID.
	doctor := func(code int) diagnosis {
		t.Helper()
		found := n.doctor(d, "-state-dir", n.Path("no-daemon"))
		found.wantCode(t, code)
		return found
	}
	doctor(0).want(t, "ok", "cold-start")
	wantMentions(t, d.Run("wait").Stdout, "node token is alive: Consul has confirmed it")

	t.Log("the secret ID is wrong")
	good := n.ReadFile(n.Path("secret-id"))
	n.WriteFile("secret-id", n.Secret("a wrong secret ID", cluster.UUID()))
	found := doctor(3)
	found.wantNoOK(t, "cold-start")
	found.want(t, "unknown", "cold-start", "node")
	found = n.doctor(d)
	found.wantNoOK(t, "cold-start")
	if found.Code == 0 {
		t.Errorf("doctor exits with 0 beside the daemon: %+v", found.Findings)
	}
	n.WriteFile("secret-id", good)

	t.Log("the agent is down")
	n.Agent.Stop()
	result := d.Run("wait")
	if result.Code != 0 || strings.Contains(result.Stdout, "alive") || !strings.Contains(result.Stdout, "not confirmed") {
		t.Errorf("regkeep wait: %s", result)
	}
	d.Stop()
	leases := len(n.vault.Leases("node"))
	doctor(1).want(t, "unknown", "cold-start", "Vault gives its tokens")
	if left := len(n.vault.Leases("node")); left != leases {
		t.Errorf("there were %d leases, and are %d after doctor", leases, left)
	}

	t.Log("and Vault is sealed")
	n.vault.Seal()
	found = doctor(1)
	found.wantNoOK(t, "cold-start")
	found.want(t, "failed", "vault", "sealed")
}

// restartWith restarts the agent with other configuration.
func (n *node) restartWith(config string) {
	n.t.Helper()
	n.Agent.Stop()
	n.Agent.Config = config
	n.Agent.Start()
	n.Agent.WaitSynced()
}

func TestABlockedEndpointIsNamed(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	sidecar := object{"Check": object{"CheckID": "proxy-ttl", "TTL": "1h"}}
	n.Agent.Register(n.token, object{"Name": "web", "Port": 80, "Connect": object{"SidecarService": sidecar}})
	d := n.startDaemon()
	block := func(prefix string) { n.restartWith(fmt.Sprintf("http_config { block_endpoints = [%q] }", prefix)) }
	const remedy = "out of http_config.block_endpoints, and restart Consul"

	block("/v1/acl")
	found := n.doctor(n.flags()...)
	found.wantCode(t, 1)
	found.want(t, "failed", "consul-agent", "/v1/acl/token/self", remedy)
	found.never(t, "leader")

	block("/v1/internal")
	n.doctor(n.flags()...).want(t, "problem", "consul-agent", "/v1/internal/acl/authorize", remedy)
	n.replaceToken()
	d.WaitStatus("status and the sidecar name the block", func(s cluster.Status) bool {
		return hasProblem(s, "consul-agent", "/v1/internal/acl/authorize", remedy) &&
			strings.Contains(s.Entry("web").Detail+s.Entry("web-sidecar-proxy").Detail, remedy)
	})

	block("/v1/acl")
	n.replaceToken()
	wantNeverSaid(t, d.WaitStatus("the new token's problem names the block", func(s cluster.Status) bool {
		return hasProblem(s, "token-unverified", "/v1/acl/token/self", remedy)
	}), "has a leader")

	t.Log("the remedy works, and the endpoints that the manual leaves out may stay blocked")
	n.restartWith(`http_config { block_endpoints = ["/v1/acl/policy", "/v1/internal/ui", "/v1/kv", "/v1/session"] }`)
	n.Agent.WaitAllOn(n.token)
	d.WaitHealthy()
	n.doctor(n.flags()...).wantCode(t, 0)
}

func TestAnIssuerThatConsulCannotReachIsNotBlamedOnTheJWT(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	issuer := n.StartIssuer()
	keys := n.StartProxy(issuer.KeysURL)
	method := func(kubernetes string) object {
		if n.Version.AtLeast("1.8") {
			config := object{"JWKSURL": keys.URL, "BoundAudiences": []string{"regkeep"}}
			return object{"Name": "machines", "Type": "jwt", "Config": config}
		}
		return object{"Name": "machines", "Type": "kubernetes", "Config": object{
			"Host": kubernetes, "CACert": n.ReadFile(issuer.KubernetesCA), "ServiceAccountJWT": issuer.Sign(cluster.Machine()),
		}}
	}
	n.Server().Put("/v1/acl/auth-method", method("https://"+n.ClaimHost()+":1"))
	n.Server().Put("/v1/acl/role", object{"Name": "regkeep", "Policies": []object{{"Name": n.CreatePolicy(n.policy)}}})
	n.Server().Put("/v1/acl/binding-rule", object{"AuthMethod": "machines", "BindType": "role", "BindName": "regkeep"})
	keys.Cut()
	flags := []string{
		"-consul-login-method", "machines", "-cleanup-token-file", n.cleanupFile,
		"-consul-bearer-token-file", n.WriteFile("jwt", issuer.Sign(cluster.Machine())),
	}
	const remedy = "check that they reach the auth method's"

	found := n.doctor(flags...)
	found.want(t, "problem", "registration-token", remedy)
	found.never(t, "does not accept the JWT", "has a leader")
	d := n.Agent.NewDaemon(flags...)
	d.Start()
	waitSays(d, "consul-login", remedy)

	keys.Heal()
	n.Server().Put("/v1/acl/auth-method/machines", method(issuer.KubernetesURL))
	d.WaitHealthy()
}

func TestACertificateFromTheConnectCAIsNamed(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.Config = "ports { https = 18501 }\n"
	n.AutoEncrypt()
	ca, address := n.WriteFile("ca.pem", n.ReadFile(n.NewCA().File)), "https://"+n.Agent.Host+":18501"
	flags := n.flags("-consul-addr", address, "-consul-ca-file", ca, "-consul-tls-server-name", "localhost")

	found := n.doctor(flags...)
	found.want(t, "failed", "consul-agent", "auto_encrypt", "/v1/connect/ca/roots")
	found.never(t, "start the Consul agent")
	found = n.doctor(n.flags("-consul-addr", "http://"+n.Agent.Host+":18501")...)
	found.want(t, "failed", "consul-agent", "https://")
	found.never(t, "start the Consul agent")
	d := n.Agent.NewDaemon(flags...)
	d.Start()
	wantNeverSaid(t, d.WaitStatus("status names the CA", func(s cluster.Status) bool {
		return hasProblem(s, "consul-agent", "/v1/connect/ca/roots")
	}), "is the agent running")

	var connect struct{ Roots []struct{ RootCert string } }
	n.Server().Get("/v1/connect/ca/roots", &connect)
	var roots string
	for _, root := range connect.Roots {
		roots += root.RootCert + "\n"
	}
	n.WriteFile(ca, roots)
	d.WaitHealthy()
}

// startLoneDaemon starts a daemon that has no Consul agent, and returns its process and a way to ask it.
func startLoneDaemon(t *testing.T, s *cluster.Sandbox, flags ...string) (*cluster.Command, func() cluster.Result) {
	t.Helper()
	dir := s.Path("parent", "state")
	daemon := s.StartRegkeep(nil, append([]string{"agent", "-consul-addr", s.ClaimHost() + ":18500"}, flags...)...)
	status := func() cluster.Result { return s.Regkeep("status", "-state-dir", dir) }
	cluster.Eventually(t, "the daemon has started", func() error {
		if result := status(); result.Code != 3 {
			return errors.New(result.String())
		}
		return nil
	})
	return daemon, status
}

func TestADaemonWhoseStateDirectoryIsDeletedIsNotCalledStopped(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	parent, dir := s.Path("parent"), s.Path("parent", "state")
	_, status := startLoneDaemon(t, s, "-state-dir", dir)

	t.Log("a command waits until the daemon has made the directory again")
	if err := os.Rename(dir, s.Path("moved")); err != nil {
		t.Fatal(err)
	}
	if result := status(); result.Code != 3 {
		t.Errorf("regkeep status: %s", result)
	}

	t.Log("a dangling link in the place of its parent keeps the daemon from that")
	cluster.Eventually(t, "the parent is a link", func() error {
		return errors.Join(os.RemoveAll(parent), os.Symlink(s.Path("absent"), parent))
	})
	result := status()
	if result.Code != 1 || !strings.Contains(result.Stderr, "is running, but its state directory") {
		t.Errorf("regkeep status: %s", result)
	}
	if err := errors.Join(os.Remove(parent), os.MkdirAll(dir, 0o700)); err != nil {
		t.Fatal(err)
	}
	if result := status(); result.Code != 3 {
		t.Errorf("after the remedy, regkeep status: %s", result)
	}
}

func TestValidateDoesNotPassAReloadThatItCouldNotCheck(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	stateIn := func(dir string) string { return s.WriteFile("regkeep.hcl", fmt.Sprintf("state_dir = %q\n", dir)) }
	daemon, _ := startLoneDaemon(t, s, "-config", stateIn(s.Path("parent", "state")))

	stateIn(s.Path("elsewhere"))

	wantValidate(t, s, 2, "needs a restart", "-daemon", fmt.Sprint(daemon.PID()), "-reload")
}

func TestTheRemedyForADeadAgentTokenOutlastsAReload(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Revoke(n.Agent.Token)
	// reload gives the agent new node metadata, which it writes with its own token.
	reload := func() { n.Agent.Config = fmt.Sprintf("node_meta { mark = %q }", cluster.UUID()); n.Agent.Reload() }
	reload()

	n.doctor(n.flags()...).want(t, "warning", "agent-token", "set-agent-token agent TOKEN", "acl.tokens.agent")

	waitWritten := func() {
		t.Helper()
		written := func(f finding) bool { return f.Level == "ok" && f.Check == "agent-token" }
		cluster.Eventually(t, "doctor finds the node written", func() error {
			if found := n.doctor(n.flags()...); !slices.ContainsFunc(found.Findings, written) {
				return fmt.Errorf("it finds %+v", found.Findings)
			}
			return nil
		})
	}
	n.Agent.Token = n.Mint(cluster.AgentPolicy(n.Agent.Node))
	n.Agent.Put("/v1/agent/token/agent", object{"Token": n.Agent.Token.Secret})
	waitWritten()

	reload()
	// Only a full sync writes the metadata. A new token in any slot starts one, and this one can write no node.
	n.Agent.Put("/v1/agent/token/default", object{"Token": n.Mint(`key "none" { policy = "read" }`).Secret})
	waitWritten()
}
