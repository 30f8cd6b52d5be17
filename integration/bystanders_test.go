package integration

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// sent returns the daemon's registrations whose body has the text.
func sent(d *cluster.Daemon, text string) []cluster.Request {
	return slices.DeleteFunc(d.Consul.Requests("/v1/agent/"), func(r cluster.Request) bool {
		return !strings.HasSuffix(r.Path, "/register") || !strings.Contains(r.Body, text)
	})
}

func hasProblem(s cluster.Status, code string, words ...string) bool {
	return s.Code == 3 && slices.ContainsFunc(s.Problems, func(p cluster.Problem) bool {
		return p.Code == code && !slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(p.Message, w) })
	})
}

// Registering such a check again keeps the agent's lock for up to a minute.
func TestRemoteAliasCheckStaysAndKeepsItsLease(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	alias := object{"CheckID": "remote", "AliasNode": l.Agent.Node, "AliasService": "web-1"}
	l.Agent.Register(first, object{"Name": "a", "Checks": []object{alias, {"CheckID": "a-ttl", "TTL": "1h", "Status": "passing"}}})
	l.Agent.WaitCheck("remote", "passing")

	for range 5 {
		l.daemon.Rotate()
	}

	if err := errors.Join(none(sent(l.daemon, "AliasNode\":\""+l.Agent.Node)), l.Agent.StoredOn(first, "check/remote")); err != nil {
		t.Fatal(err)
	}
	l.Agent.WaitStoredOn(l.ReadToken(l.sink), "service/a", "check/a-ttl", "service/web-1")
	l.daemon.WaitStatus("the check is reported", func(s cluster.Status) bool {
		return s.Code == 3 && s.Entry("a").State == "stranded" && strings.Contains(s.Entry("a").Detail, "AliasNode")
	})
	cluster.Holds(t, 2*time.Second, "its lease is kept", func() error {
		if !l.Alive(first) {
			return errors.New("it was revoked")
		}
		return nil
	})
}

func TestRemoteAliasCheckKeepsItsLeaseWhileOtherChecksWaitForTheirProbes(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	l.Agent.Register(first, object{"Name": "a", "Check": object{"AliasNode": l.Agent.Node, "AliasService": "web-1"}})
	// Each check moves once, and then waits on that token for an hour.
	for i := range 5 {
		l.Agent.Register(l.ReadToken(l.sink), object{"Name": fmt.Sprint("slow-", i), "Check": object{"TCP": l.Agent.Host + ":18500", "Interval": "1h"}})
		l.daemon.WaitPass()
		l.daemon.Rotate()
	}

	if status := l.daemon.WaitPass(); !l.Alive(first) || hasProblem(status, "token-cut-off") {
		t.Errorf("the alias check's token is alive: %t; the problems are %v", l.Alive(first), status.Problems)
	}
}

func TestServiceMovesWhenItsOnlyCheckIsARemoteAliasOnALastingToken(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.Register(n.token, object{"Name": "a"})
	n.Agent.As(n.Root).Put("/v1/agent/check/register", object{"ID": "remote", "Name": "remote", "ServiceID": "a", "AliasNode": n.Agent.Node})
	d := n.startDaemon()

	n.replaceToken()

	n.Agent.WaitStoredOn(n.token, "service/a")
	d.WaitHealthy()
}

func TestDeclaredProxyIsNotMovedToATokenThatCannotReadOtherNodes(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.WriteFile("services/web.hcl", `service { name = "web", port = 80, connect { sidecar_service {} } }`)
	d := n.Agent.NewDaemon(n.flags("-services-dir", n.Path("services"))...)
	d.HideDataDir()
	d.Start()
	printed := n.token
	n.Agent.WaitStoredOn(printed, "service/web-sidecar-proxy")

	n.setToken(n.Mint(`service_prefix "" { policy = "write" } node "client-1" { policy = "read" } agent "client-1" { policy = "read" }`))

	d.WaitStatus("the rule is named", func(s cluster.Status) bool {
		return s.Code == 3 && strings.Contains(s.Entry("web").Detail, "node_prefix")
	})
	if err := n.Agent.StoredOn(printed, "service/web-sidecar-proxy"); err != nil {
		t.Error(err)
	}
	n.replaceToken()
	n.Agent.WaitAllOn(n.token)
}

func TestEditOfADeclaredServiceLeavesItsRemoteAliasCheckRunning(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	declare := func(port int) {
		n.WriteFile("services/a.hcl", fmt.Sprintf(`service {
  name = "a"
  port = %d
  checks = [{ alias_node = "client-1", alias_service = "consul" }, { ttl = "1h" }]
}`, port))
	}
	declare(1)
	d := n.startDaemon("-services-dir", n.Path("services"))
	n.Agent.WaitServices("a")

	declare(2)

	cluster.Eventually(t, "the edit is applied", func() error {
		if port := n.Agent.Catalog().Services["a"]["Port"]; port != 2.0 {
			return fmt.Errorf("the port is %v", port)
		}
		return nil
	})
	if again := sent(d, "AliasNode"); len(again) != 1 {
		t.Errorf("the alias check was sent %d times", len(again))
	}
	if err := n.Agent.StoredOn(n.token, "check/service:a:1", "check/service:a:2"); err != nil || len(n.Agent.Stored()) != 3 {
		t.Errorf("the checks changed their IDs: %v, %v", err, n.Agent.Stored())
	}
}

// The agent waits, under its lock, for the probe of an HTTP check that it restarts.
func TestCheckWhoseTargetHangsMovesWhenThatAnswers(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	var hangs atomic.Bool
	hangs.Store(true)
	app := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if hangs.Load() {
			<-r.Context().Done()
		}
	}))
	t.Cleanup(app.Close)
	n.Agent.RegisterPassing(n.token, "other")
	n.Agent.Register(n.token, object{"Name": "slow", "Check": object{"CheckID": "http", "HTTP": app.URL, "Interval": "1s", "Timeout": "1s", "Status": "passing"}})
	n.Agent.WaitCheck("http", "critical")
	d := n.startDaemon()

	old := n.replaceToken()
	n.Agent.WaitStoredOn(n.token, "service/other")
	d.WaitPass()
	if err := n.Agent.StoredOn(old, "check/http"); err != nil {
		t.Fatal(err)
	}
	n.Revoke(old)
	hangs.Store(false)

	n.Agent.WaitCheck("http", "passing")
	n.Agent.WaitAllOn(n.token)
}

func TestProxyIsNotMovedToATokenThatCannotReadOtherNodes(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.registerSidecar()
	d := n.startDaemon()
	printed := n.token
	var seen []object
	n.Agent.As(printed.Secret).Get("/v1/health/service/consul", &seen)
	if len(seen) != 1 {
		t.Errorf("with the printed policy a proxy sees %d instances on other nodes, want 1", len(seen))
	}

	n.setToken(n.Mint(`service_prefix "" { policy = "write" } node "client-1" { policy = "read" } agent "client-1" { policy = "read" }`))

	n.Agent.WaitStoredOn(n.token, "service/api-1", "check/api-ttl")
	d.WaitStatus("the rule is named", func(s cluster.Status) bool {
		proxy := s.Entry("api-1-sidecar-proxy")
		return s.Code == 3 && proxy.State == "stranded" && strings.Contains(proxy.Detail, `node_prefix "" { policy = "read" }`)
	})
	if err := n.Agent.StoredOn(printed, "service/api-1-sidecar-proxy"); err != nil {
		t.Error(err)
	}
	n.doctor(n.flags("-adopt", "*")...).want(t, "problem", "permission", `lacks node_prefix ""`)

	t.Log("a proxy that its owner registers under that token is reported too")
	n.Agent.Register(n.token, object{"Name": "edge", "Kind": "connect-proxy", "Port": 1, "Proxy": object{"DestinationServiceName": "db"}})
	d.WaitStatus("the rule is named", func(s cluster.Status) bool { return hasProblem(s, "permission", "edge", "node_prefix") })

	n.replaceToken()
	n.Agent.WaitAllOn(n.token)
	d.WaitHealthy()
}

func TestMeshGatewayIsMovedOnlyWithItsRules(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.Register(n.token, object{"Name": "gateway", "Kind": "mesh-gateway", "Port": 8443})
	d := n.startDaemon()
	if !n.Version.AtLeast("1.13") { // It has no such rules, and refuses a question about them.
		n.rotate()
		return
	}
	for _, rule := range []string{`mesh = "write"`, `peering = "read"`} {
		n.replaceToken()
		d.WaitStatus("the rule is named", func(s cluster.Status) bool { return s.Code == 3 && strings.Contains(s.Entry("gateway").Detail, rule) })
		n.policy += "\n" + rule
	}
	n.rotate()
	d.WaitHealthy()
}

// Without the right to read its target, such a check crashes a recent agent.
func TestDeclaredAliasCheckWaitsForTheRightToReadItsTarget(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.setToken(n.Mint(`service_prefix "" { policy = "write" } node "client-1" { policy = "read" } agent "client-1" { policy = "read" }`))
	n.WriteFile("services/a.json", `{"service": {"name": "a", "check": {"id": "remote", "alias_node": "server-1", "alias_service": "consul"}}}`)

	d := n.startDaemon("-services-dir", n.Path("services"))

	d.WaitStatus("the rule is named", func(s cluster.Status) bool {
		return hasProblem(s, "services-dir", `node "server-1" { policy = "read" }`)
	})
	n.replaceToken()
	n.Agent.WaitCheck("remote", "passing")
}

// servesANewConnection asks a Consul or Nomad agent, as a bystander would.
func servesANewConnection(agent string) error {
	resp, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get(agent + "/v1/status/leader")
	if err != nil {
		return fmt.Errorf("a bystander gets %w", err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("a bystander gets %s from %s", resp.Status, agent)
	}
	return nil
}

// The agent counts the connection of a blocking query until its wait ends, even
// after the caller has gone, and allows all of loopback 200.
func TestRotationsAndRestartsDoNotUseUpTheAgentsConnections(t *testing.T) {
	t.Parallel()
	const limit = "limits { http_max_conns_per_client = %d }"
	n := startNode(t, cluster.Options{Config: map[string]string{"client-1": fmt.Sprintf(limit, 30)}}, cluster.RegistrationPolicy)
	nomad := n.StartNomad(cluster.NomadOptions{ConsulToken: n.Mint(cluster.BlindCleanupPolicy(n.Agent.Node)).Secret, Config: fmt.Sprintf(limit, 15)})
	n.Agent.RegisterPassing(n.token, "web-1")
	d := n.Agent.NewDaemon("-token-file", n.tokenFile, "-nomad-addr", nomad.URL)
	d.ConsulAddr = n.Agent.URL
	d.Start()
	d.WaitReady()
	bystanderIsServed := func(after string) {
		if err := errors.Join(servesANewConnection(n.Agent.URL), servesANewConnection(nomad.URL)); err != nil {
			t.Fatalf("after %s: %v", after, err)
		}
	}

	for i := range 20 {
		n.rotate()
		bystanderIsServed(fmt.Sprint(i+1, " rotations"))
	}
	for i := range 20 {
		d.Kill()
		d.Start()
		d.WaitReady()
		bystanderIsServed(fmt.Sprint(i+1, " restarts"))
	}
}

func TestTheServiceDecidesForItsUnit(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	living, revoked := n.Mint(n.policy), n.Mint(n.policy)
	for id, token := range map[string]cluster.Token{"living": living, "cut-off": revoked} {
		n.Agent.RegisterPassing(token, id)
		n.Agent.As(n.token.Secret).Put("/v1/agent/check/register", object{"ID": id + "-ours", "Name": "ours", "ServiceID": id, "TTL": "1h", "Status": "passing"})
	}
	n.Revoke(revoked)
	d := n.startDaemon()
	d.WaitStatus("the revocation is known", func(s cluster.Status) bool { return s.Entry("cut-off").State == "stranded" })

	old := n.replaceToken()

	n.Agent.WaitStoredOn(n.token, "check/living-ours")
	d.WaitPass()
	if err := errors.Join(n.Agent.StoredOn(living, "service/living", "check/living-ttl"), n.Agent.StoredOn(revoked, "service/cut-off", "check/cut-off-ttl"),
		n.Agent.StoredOn(old, "check/cut-off-ours"), n.Agent.CheckIs("living-ours", "passing")); err != nil {
		t.Error(err)
	}
}
