package integration

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

// leakedConfig has a token as the agent's default, and as that of a service.
const leakedConfig = `
ports { dns = 18600 }
acl { tokens { default = %[1]q } }
service {
  name  = "static"
  token = %[1]q
  check = { id = "static-http", name = "static", http = %[2]q, interval = "200ms" }
}`

// resolves asks an agent's DNS for the healthy instances of each service.
func resolves(ctx context.Context, a *cluster.Agent, services ...string) error {
	resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, a.Host+":18600")
	}}
	for _, service := range services {
		if _, err := resolver.LookupIP(ctx, "ip4", service+".service.consul."); err != nil {
			return err
		}
	}
	return nil
}

func TestManualGetsOffALeakedToken(t *testing.T) {
	t.Parallel()
	s := newFleetSite(t, 2)
	const policy = `service_prefix "" { policy = "write" }` + "\n" + `node_prefix "" { policy = "read" }`
	leaked, next := s.Mint(policy), s.Mint(policy)
	target := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(target.Close)

	// The first node has everything on the token. The second only has it as its default token, from the API.
	s.Agent.Stop()
	s.Agent.Config = fmt.Sprintf(leakedConfig, leaked.Secret, target.URL)
	s.Agent.Start()
	s.Agent.WaitSynced()
	s.Clients[1].Put("/v1/agent/token/default", object{"Token": leaked.Secret})
	api := func(id, address string) object {
		return object{"ID": id, "Name": "api", "Address": address, "Check": object{"HTTP": target.URL, "Interval": "200ms", "Status": "passing"}}
	}
	s.Agent.Register(leaked, api("api-1", s.Agent.Host))
	s.Agent.RegisterPassing(leaked, "web-1")
	s.Agent.Register(next, withCheck("worker", "worker")) // its owner sends heartbeats with the leaked token all the same
	senders := map[string]cluster.Token{cluster.CheckID("web-1"): leaked, cluster.CheckID("worker"): leaked}

	var readers []*manualReader
	var daemons []*cluster.Daemon
	for _, a := range s.Clients {
		r := newManualReader(t, s.Cluster, a, &cluster.Vault{})
		cleanup := s.Mint(s.Init("policy-cleanup", "-node", a.Node, "-fleet-prefix", fleetPrefix))
		d := a.NewDaemon("-token-file", s.WriteFile(a.Node+".token", s.Mint(cluster.RegistrationPolicy(a.Node)).Secret),
			"-cleanup-token-file", s.WriteFile(a.Node+".cleanup", cleanup.Secret), "-fleet-prefix", fleetPrefix, "-adopt", "api-*")
		d.StateDir = r.path("/var/lib/regkeep")
		d.Start()
		readers, daemons = append(readers, r), append(daemons, d)
	}
	first, second := readers[0], readers[1]
	serving := func() error { return resolves(t.Context(), s.Agent, "api", "web", "worker", "static") }
	cluster.Eventually(t, "every service is in DNS", serving)
	daemons[0].WaitReady()
	daemons[1].WaitReady()

	// step runs one command of the manual, and requires that every service is still healthy in DNS.
	step := func(r *manualReader, heading string, block int, env ...string) cluster.Result {
		t.Helper()
		env = append(env, "ACCESSOR="+leaked.Accessor, "NEW_TOKEN="+next.Secret, "CONSUL_HTTP_TOKEN="+s.Root)
		result := r.start(manualBlocks(t, "on-call.md", heading, "sh")[block], env...).Result()
		if err := serving(); err != nil {
			t.Fatalf("after %q: %v", heading, err)
		}
		return result
	}
	want := func(result cluster.Result, code int, mentions ...string) cluster.Result {
		t.Helper()
		if result.Code != code {
			t.Fatalf("want exit %d: %s", code, result)
		}
		wantMentions(t, result.Stdout, mentions...)
		return result
	}
	const find, move, replace, vouch = "1. Find the nodes", "2. Move the entries", "3. Replace it where it is still in use",
		"4. Vouch for what Consul does not show"

	want(step(second, move, 0), 3, "default token", "not safe")
	want(step(first, move, 0), 3, "web-1")
	moved := want(step(first, move, 1), 3, "default token", "extra.hcl (service.token)", "not safe")
	cluster.Eventually(t, "fleet finds both nodes", func() error {
		found := step(first, find, 0)
		listed, _, _ := strings.Cut(found.Stdout, "cannot say")
		if !strings.Contains(listed, "client-1") || !strings.Contains(listed, "client-2") {
			return fmt.Errorf("%s", found)
		}
		return nil
	})
	want(step(first, vouch, 0, "TOPICS=heartbeats,config,slots"), 3, "not safe")

	for check := range senders { // the operator knows only what evict has said
		if regexp.MustCompile(`heartbeats of .*` + check).MatchString(moved.Stdout) {
			senders[check] = next
		}
	}
	s.WriteFile(s.Agent.ConfigDir()+"/extra.hcl", fmt.Sprintf(leakedConfig, next.Secret, target.URL))
	want(step(first, move, 0), 3, "whether it has reloaded", "which a reload empties")
	want(step(first, replace, 0), 0)
	want(step(second, replace, 1), 0)
	if next := want(step(second, move, 0), 3, "set-agent-token"); strings.Contains(next.Stdout, "consul reload") {
		t.Errorf("a reload would empty the default slot of this node: %s", next)
	}
	for _, r := range readers {
		unknown := want(step(r, move, 0), 3, "It is unknown")
		t.Log(unknown.Stdout)
		topics := regexp.MustCompile(`-vouch ([a-z,]+)`).FindStringSubmatch(unknown.Stdout)
		want(step(r, vouch, 0, "TOPICS="+topics[1]), 0, "safe to revoke")
	}
	want(step(first, "5. Delete it", 0), 0)

	t.Log("the agent's cache accepts the deleted token for a while")
	s.Agent.Register(leaked, api("api-1", "127.66.66.66"))
	s.Agent.Register(leaked, api("api-2", "127.66.66.66"))
	daemons[0].WaitPass()
	daemons[0].WaitPass()
	if rows := s.Agent.Catalog().Services; rows["api-2"] != nil || rows["api-1"]["Address"] != s.Agent.Host {
		t.Errorf("what the leaked token wrote was published: %v", rows)
	}
	for check, token := range senders {
		if !s.Alive(token) {
			t.Errorf("the heartbeats of %s are locked out, and evict did not say so", check)
		}
	}
	if err := serving(); err != nil {
		t.Error(err)
	}

	t.Log("health reaches the catalog without regkeep's help")
	daemons[0].Stop()
	target.Close()
	s.Agent.SetCheck(cluster.CheckID("web-1"), "critical")
	s.Agent.WaitCheck(cluster.CheckID("web-1"), "critical")
	s.Agent.WaitCheck("static-http", "critical")
}
