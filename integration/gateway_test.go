package integration

import (
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestGatewayNeverShowsTheToken(t *testing.T) {
	t.Parallel()
	// With these rights Consul would show the token at every endpoint that can.
	n := startNode(t, cluster.Options{Config: map[string]string{"client-1": "enable_script_checks = true\nenable_debug = true"}}, func(node string) string {
		return gatewayPolicy(node) + "acl = \"write\"\noperator = \"write\"\nquery_prefix \"\" { policy = \"write\" }\n"
	})
	g := newGate(t, n.Sandbox)
	d := n.startDaemon(g.flags()...)
	n.Agent.As(n.token.Secret).Must(http.MethodPost, "/v1/query", object{"Name": "q", "Token": n.token.Secret, "Service": object{"Service": "web"}}, nil)
	direct := strings.TrimPrefix(n.Agent.URL, "http://")
	for _, path := range []string{"/v1/acl/token/self", "/v1/%61cl/token/self", "/v1/query"} {
		if reply := g.askAt(direct, n.token.Secret, http.MethodGet, path, ""); !strings.Contains(reply.body, n.token.Secret) {
			t.Fatalf("Consul itself does not show the token at %s, so the test proves nothing: %v", path, reply)
		}
	}

	g.must(http.MethodPut, "/v1/agent/service/register", `{"Name": "web", "ID": "a/b c", "Port": 80, "Connect": {"SidecarService": {}}}`)
	n.Agent.WaitAllOn(n.token)
	for _, path := range []string{
		"/v1/agent/self", "/v1/agent/services", "/v1/agent/checks", "/v1/agent/service/a%2Fb%20c", "/v1/agent/service/a%2Fb%20c-sidecar-proxy",
		"/v1/catalog/node/" + n.Agent.Node, "/v1/query/q/execute",
	} {
		n.ForbidSecrets(path, fmt.Sprint(g.must(http.MethodGet, path, "")))
	}
	for _, path := range []string{
		"/v1/acl/token/self", "/v1/acl/tokens", "/v1/acl/token/" + n.token.Accessor, "/v1/%61cl/token/self", "/%761/acl/token/self",
		"/v1/acl%2Ftoken/self", "/v1%2facl/token/self", "//v1/acl/token/self", "/v1//acl/token/self", "/v1/./acl/token/self",
		"/v1/kv/../acl/token/self", "/v1/kv/%2e%2e/acl/token/self", "/v1/kv/..%2Facl/token/self", "/v1/kv/%252e%252e/acl/token/self",
		"/v1/kv/..;/acl/token/self", "/v1/kv/..%5Cacl/token/self", "/V1/ACL/token/self",
		"/v1/query", "/v1/query/q/explain", "/v1/snapshot", "/v1/internal/acl/authorize", "/debug/pprof/cmdline",
	} {
		reply := g.ask(http.MethodGet, path, "")
		n.ForbidSecrets(path, fmt.Sprint(reply))
		if reply.status == 0 || reply.header.Get("X-Regkeep-Gateway") == "lent" {
			t.Errorf("GET %s: status %d, headers %v", path, reply.status, reply.header)
		}
	}
	if reply := g.ask(http.MethodPut, "/v1/agent/service/register", `{"Name": "script", "Check": {"Args": ["/bin/true"], "Interval": "1h"}}`); reply.status != http.StatusForbidden {
		t.Errorf("registering a script check: %v", reply)
	}
	for _, request := range d.Consul.Requests("") {
		if strings.Contains(fmt.Sprint(request.Header, request.Query, request.Body), g.key) {
			t.Errorf("the key reached Consul in %s", request)
		}
	}

	for _, token := range []string{"", cluster.UUID()} {
		for _, ask := range [][2]string{{"GET", "/v1/agent/services"}, {"GET", "/v1/agent/self"}, {"PUT", "/v1/kv/a"}, {"GET", "/v1/status/leader"}} {
			got, want := g.askAt(g.address, token, ask[0], ask[1], ""), g.askAt(direct, token, ask[0], ask[1], "")
			if got.status != want.status || got.status == http.StatusOK && got.body != want.body {
				t.Errorf("%v with token %q: the gateway gave %v, and Consul %v", ask, token, got, want)
			}
		}
	}
}

func TestGatewayKeepsItsCertificateForKeyHolders(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	ca, g := n.NewCA(), newGate(t, n.Sandbox)
	pair := ca.IssueClient()
	d := n.Agent.NewDaemon(n.flags(append(g.flags(), "-consul-ca-file", ca.File, "-consul-cert-file", pair.CertFile, "-consul-key-file", pair.KeyFile)...)...)
	d.ConsulAddr = n.Agent.RequireTLS(ca)
	d.Start()
	d.WaitReady()

	// Consul answers this to any token, but only to a client with a certificate.
	g.must(http.MethodGet, "/v1/status/leader", "")
	for _, token := range []string{"", cluster.UUID(), n.token.Secret} {
		if reply := g.askAt(g.address, token, http.MethodGet, "/v1/status/leader", ""); reply.status != http.StatusBadGateway {
			t.Errorf("without the key: %v", reply)
		}
	}
}

func TestGatewayRestartsUnderLoadWithSocketActivation(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{}, gatewayPolicy)
	g := newGate(t, n.Sandbox)
	socket := listenAsSystemd(t, g.address)

	// Each write has a connection of its own, and Go's client never repeats one.
	g.client.Transport.(*http.Transport).DisableKeepAlives = true
	var answered atomic.Int64
	var done atomic.Bool
	var load sync.WaitGroup
	d := n.Agent.NewDaemon(n.flags(g.flags()...)...)
	d.StartActivated(socket)
	defer load.Wait()
	defer done.Store(true)
	for range 4 {
		load.Go(func() {
			for !done.Load() {
				if reply := g.ask(http.MethodPut, "/v1/kv/load", "x"); reply.status != http.StatusOK {
					t.Errorf("a write under load: %v", reply)
					return
				}
				answered.Add(1)
			}
		})
	}
	waitServing := func() {
		enough := answered.Load() + 40
		cluster.Eventually(t, "writes are answered", func() error {
			if got := answered.Load(); got < enough && !t.Failed() {
				return fmt.Errorf("%d of %d are", got, enough)
			}
			return nil
		})
	}
	g.must(http.MethodPut, "/v1/kv/quiet", "same")
	for range 5 {
		waitServing()
		watchers := g.watchKey("quiet", 3)
		d.Stop()
		d.StartActivated(socket)
		for _, reply := range watchers() {
			if reply.status != http.StatusOK || reply.body != "same" {
				t.Errorf("a blocking query across the restart: %v", reply)
			}
		}
	}
	waitServing()
}

func TestACrashLoopOfTheGatewayDoesNotUseUpTheAgentsConnections(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{Config: map[string]string{"client-1": "limits { http_max_conns_per_client = 40 }"}}, gatewayPolicy)
	g := newGate(t, n.Sandbox)
	d := n.Agent.NewDaemon(n.flags(g.flags()...)...)
	d.ConsulAddr = n.Agent.URL
	n.Server().Put("/v1/kv/quiet", "same")

	for range 4 {
		d.Start()
		d.WaitReady()
		watchers := g.watchKey("quiet", 10)
		<-time.After(2500 * time.Millisecond) // into their second step
		d.Kill()
		if replies := watchers(); slices.ContainsFunc(replies, func(r gateReply) bool { return r.status != 0 }) {
			t.Fatalf("a query was answered before its time: %v", replies)
		}
		if err := servesANewConnection(n.Agent.URL); err != nil {
			t.Fatal(err)
		}
	}
}

// From Consul 1.10, an agent that has not loaded a service when a query's wait runs out says that it has no instances.
func TestAYoungGatewayDoesNotEmptyAServiceWhileTheServerIsSlow(t *testing.T) {
	t.Parallel()
	const path = "/v1/health/service/web"
	n := startNode(t, cluster.Options{}, gatewayPolicy)
	n.Agent.RegisterPassing(n.token, "web")
	g := newGate(t, n.Sandbox)
	d := n.Agent.NewDaemon(n.flags(g.flags()...)...)
	d.Start()
	d.WaitReady()
	index := g.must(http.MethodGet, path, "").header.Get("X-Consul-Index")

	n.Server().Signal(syscall.SIGSTOP)
	answer := make(chan gateReply)
	go func() { answer <- g.ask(http.MethodGet, path+"?wait=6s&index="+index, "") }()
	<-time.After(2500 * time.Millisecond) // past the first step, and too short for the server to count as failed
	n.Server().Signal(syscall.SIGCONT)

	if reply := <-answer; reply.status != http.StatusOK || !strings.Contains(reply.body, `"Service":"web"`) {
		t.Errorf("got %v", reply)
	}
}

func TestGatewayFollowsTokensKeysAndReloads(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{}, gatewayPolicy)
	g := newGate(t, n.Sandbox)
	config := n.WriteFile("regkeep.hcl", "dry_run = false")
	n.doctor(n.flags(g.flags()...)...).want(t, "warning", "gateway", "does not answer")
	d := n.startDaemon(append(g.flags(), "-config", config)...)
	n.doctor(n.flags(g.flags()...)...).want(t, "ok", "gateway", g.address)
	n.doctor(n.flags("-gateway", strings.TrimPrefix(n.Agent.URL, "http://"), "-gateway-key-file", g.keyFile)...).want(t, "problem", "gateway", "something other")

	g.must(http.MethodPut, "/v1/agent/service/register", `{"Name": "web"}`)
	g.must(http.MethodPut, "/v1/kv/a", "1")
	watchers := g.watchKey("a", 149)
	// Unlike a KV read or the list of services, this one has its token looked up again when it wakes.
	services, catalog := "/v1/catalog/node/"+n.Agent.Node, make(chan gateReply, 1)
	n.Agent.WaitServices("web")
	index := g.must(http.MethodGet, services, "").header.Get("X-Consul-Index")
	go func() { catalog <- g.ask(http.MethodGet, services+"?index="+index, "") }()
	g.waitBlocked(150)
	n.rotate()
	d.Signal(syscall.SIGHUP)
	cluster.Eventually(t, "regkeep has reloaded", func() error {
		if !strings.Contains(d.Stderr(), "settings reloaded") {
			return fmt.Errorf("it logged %s", d.Stderr())
		}
		return nil
	})
	g.must(http.MethodPut, "/v1/kv/a", "2")
	if replies := watchers(); slices.ContainsFunc(replies, func(r gateReply) bool { return r.body != "2" }) {
		t.Errorf("blocking queries that outlived their token and a reload: %v", replies)
	}
	g.must(http.MethodPut, "/v1/agent/service/register", `{"Name": "later"}`)
	if reply := <-catalog; !strings.Contains(reply.body, "later") || g.metric("retries_total") < 1 {
		t.Errorf("a catalog query that outlived its token: %v, after %d retries", reply, g.metric("retries_total"))
	}

	old, next := g.key, n.Secret("the next key", cluster.UUID())
	n.WriteFile(g.keyFile, old+"\n"+next+"\n")
	n.doctor(n.flags(g.flags()...)...).want(t, "warning", "gateway-key", "2 keys")
	g.key = next
	g.must(http.MethodGet, "/v1/kv/a", "")

	n.WriteFile(g.keyFile, next)

	n.WriteFile(config, "dry_run = true")
	d.Signal(syscall.SIGHUP)
	d.WaitStatus("regkeep is in a dry run", func(s cluster.Status) bool { return s.DryRun })
	g.must(http.MethodPut, "/v1/agent/service/register", `{"Name": "dry", "Check": {"TTL": "10m"}}`)
	g.must(http.MethodPut, "/v1/agent/check/pass/service:dry", "")
	n.Agent.WaitCheck("service:dry", "passing")
}

func TestTheGatewayWaitsForItsKeyAndItsAddress(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{}, gatewayPolicy)
	g := newGate(t, n.Sandbox)
	squatter, err := net.Listen("tcp", g.address)
	if err != nil {
		t.Fatal(err)
	}
	defer squatter.Close()
	n.WriteFile(g.keyFile, "too-short\n")
	n.Agent.RegisterPassing(n.token, "web-1")

	d := n.startDaemon(g.flags()...)
	d.WaitProblem("gateway-key")
	d.WaitProblem("gateway-closed")
	n.rotate()

	_ = squatter.Close()
	n.doctor(n.flags(g.flags()...)...).want(t, "problem", "gateway-key", "shorter")
	n.WriteFile(g.keyFile, g.key)
	d.WaitHealthy()
	g.must(http.MethodPut, "/v1/kv/a", "1")
}

// Only Consul 1.17.3 and later have these, and Nomad's templates ask for them.
func TestTheGatewayLendsTheTokenToListSharedServices(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{}, gatewayPolicy)
	g := newGate(t, n.Sandbox)
	d := n.startDaemon(g.flags()...)
	for _, path := range []string{"/v1/exported-services", "/v1/imported-services"} {
		reply, got := g.ask(http.MethodGet, path, ""), d.Consul.Requests(path)
		if len(got) != 1 || got[0].Header.Get("X-Consul-Token") != n.token.Secret {
			t.Errorf("%s did not reach Consul with the token: %v", path, reply)
		}
	}
}
