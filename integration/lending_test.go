package integration

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// startWithLeakedLease starts a daemon that adopts everything, and returns the lease from its sink.
func startWithLeakedLease(t *testing.T) (*node, *cluster.Daemon, cluster.Token) {
	t.Helper()
	// With this the agent takes the revoked token for the whole test, however slow the machine.
	longCache := cluster.Options{Config: map[string]string{"client-1": `acl { token_ttl = "1h" }`}}
	n := startNode(t, longCache, cluster.RegistrationPolicy)
	vault, sink := n.StartVault(), n.Path("sink")
	creds := vault.AddRole("web", n.policy, time.Hour, time.Hour)
	d := n.Agent.StartDaemon("-vault-addr", vault.URL, "-vault-creds", creds, "-token-sink", sink, "-adopt", "*",
		"-vault-token-file", n.WriteFile("vault-token", vault.NewToken(time.Hour, "web")), "-cleanup-token-file", n.cleanupFile)
	return n, d, n.ReadToken(sink)
}

func TestNothingIsCarriedThatALeakedTokenWritesAfterItsRevocation(t *testing.T) {
	t.Parallel()
	n, d, leaked := startWithLeakedLease(t)
	service := func(id, address string) object {
		return object{"ID": id, "Name": "web", "Address": address,
			"Check": object{"CheckID": cluster.CheckID(id), "TTL": "1h", "Status": "passing"}}
	}
	for _, id := range []string{"changed", "bare", "kept"} {
		n.Agent.Register(leaked, service(id, "127.0.0.1"))
	}
	d.Rotate("-revoke-now")
	n.WaitRevoked(leaked)
	current := n.ReadToken(n.Path("sink"))

	n.Agent.Register(leaked, service("new", "127.0.0.66"))
	n.Agent.Register(leaked, service("changed", "127.0.0.66"))
	n.Agent.Register(leaked, object{"ID": "bare", "Name": "web", "Address": "127.0.0.66"})

	notPublished := func() {
		t.Helper()
		catalog := n.Agent.Catalog()
		for id, row := range catalog.Services {
			if row["Address"] != "127.0.0.1" || len(catalog.Services) != 3 {
				t.Fatalf("the catalog has %v, and %s at %s", catalog.ServiceIDs(), id, row["Address"])
			}
		}
	}
	named := func(s cluster.Status) bool {
		notPublished()
		return s.Code == 3 && strings.Contains(problemText(s, "scope"), "withdrawn") &&
			strings.Contains(s.Entry("new").Detail, "withdrawn") && strings.Contains(s.Entry("changed").Detail, "withdrawn")
	}
	d.WaitStatus("the late writes are named", named)
	// Its check is on the current token, under which the agent would publish the service.
	n.Agent.WaitStoredOn(current, "service/bare")
	n.Agent.SetCheck(cluster.CheckID("bare"), "warning")
	n.Agent.WaitCheck(cluster.CheckID("bare"), "warning")

	d.Kill()
	d.Start()
	d.WaitPass()
	d.WaitStatus("they are named after a restart", named)
	if err := n.Agent.StoredOn(leaked, "service/new", "service/changed"); err != nil {
		t.Fatal(err)
	}

	// The remedy that the problem gives.
	n.Agent.Deregister("new")
	n.Agent.Register(current, service("changed", "127.0.0.1"))
	d.WaitHealthy()
}

func TestAProxyGainsNothingByAMove(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	d := n.startDaemon("-adopt", "_nomad-*")
	own := func(name string) string {
		return fmt.Sprintf(`service_prefix %q { policy = "write" }`+"\n"+`node_prefix "" { policy = "read" }`, name)
	}
	check := object{"TCP": n.Agent.Host + ":1", "Interval": "1h"}
	withSidecar := func(id, name string, sidecar object) object {
		sidecar["Check"] = check
		return object{"ID": id, "Name": name, "Port": 80, "Connect": object{"SidecarService": sidecar}}
	}
	callsDB := func() object {
		return object{"Proxy": object{"Upstreams": []object{{"DestinationName": "db", "LocalBindPort": 9191}}}}
	}
	narrow, ordinary, living := n.Mint(own("narrow")), n.MintForService("api", 0), n.Mint(own("web"))
	n.Agent.Register(narrow, withSidecar("_nomad-narrow", "narrow", callsDB()))
	n.Agent.Register(ordinary, withSidecar("_nomad-api", "api", callsDB()))
	n.Agent.Register(n.token, withSidecar("web-1", "web", object{"Token": living.Secret}))
	n.Agent.Register(n.token, object{"ID": "web-2", "Name": "web", "Port": 80})
	n.Agent.Register(living, object{"ID": "web-2-sidecar-proxy", "Name": "web-proxy", "Kind": "connect-proxy", "Port": 81,
		"Check": check, "Proxy": object{"DestinationServiceName": "web", "DestinationServiceID": "web-2"}})
	n.Agent.Register(living, object{"ID": "web-3", "Name": "web"})
	d.WaitStatus("all is seen", func(s cluster.Status) bool { return len(s.Entries) == 9 })
	status := d.WaitPass()

	t.Run("only what is in scope is called adopted", func(t *testing.T) {
		if in, out := status.Entry("web-1"), status.Entry("web-3"); in.Origin != "adopted" || out.InScope || out.Origin != "api" {
			t.Errorf("got %+v and %+v", in, out)
		}
	})

	// What the tokens could do has to outlast a restart of both, since a dead token cannot be asked.
	d.Stop()
	n.Revoke(narrow)
	n.Revoke(ordinary)
	n.Agent.Stop()
	n.Agent.Start()
	n.replaceToken()
	d.Start()
	n.Agent.WaitStoredOn(n.token, "service/_nomad-narrow", "service/_nomad-api", "service/_nomad-api-sidecar-proxy",
		"service/web-1", "service/web-2")
	status = d.WaitPass()

	t.Run("an adopted proxy gains no read", func(t *testing.T) {
		detail := status.Entry("_nomad-narrow-sidecar-proxy").Detail
		if err := n.Agent.StoredOn(narrow, "service/_nomad-narrow-sidecar-proxy"); err != nil || !strings.Contains(detail, `"db"`) {
			t.Errorf("got %v, and the detail %q", err, detail)
		}
	})
	t.Run("a sidecar stays on a living token of its own", func(t *testing.T) {
		err := errors.Join(n.Agent.StoredOn(living, "service/web-1-sidecar-proxy"), n.Agent.StoredOn(living, "service/web-2-sidecar-proxy"))
		if err != nil {
			t.Error(err)
		}
	})

	d.Consul.Answer("/v1/internal/", http.StatusForbidden, "Endpoint is blocked by agent configuration")
	n.replaceToken()
	d.WaitStatus("a sidecar that stays behind names the blocked endpoint", func(s cluster.Status) bool {
		return strings.Contains(s.Entry("_nomad-api-sidecar-proxy").Detail, "block_endpoints")
	})
	d.Consul.Heal()
	n.Agent.WaitStoredOn(n.token, "service/_nomad-api-sidecar-proxy")
}

func TestNothingIsCarriedThatAnEvictedLeaseWrites(t *testing.T) {
	t.Parallel()
	n, d, leaked := startWithLeakedLease(t)
	var self struct{ AccessorID string }
	n.Agent.As(leaked.Secret).Get("/v1/acl/token/self", &self)
	n.Agent.Register(leaked, object{"ID": "changed", "Name": "web", "Address": "127.0.0.1"})
	if result := d.Run("evict", "-accessor", self.AccessorID); result.Code != 0 && result.Code != 3 {
		t.Fatal(result)
	}
	n.WaitRevoked(leaked)

	for _, id := range []string{"new", "changed"} {
		n.Agent.Register(leaked, object{"ID": id, "Name": "web", "Address": "127.0.0.66"})
	}

	d.WaitStatus("the late writes are named", func(s cluster.Status) bool {
		if rows := n.Agent.Catalog().Services; len(rows) != 1 || rows["changed"]["Address"] != "127.0.0.1" {
			t.Fatalf("the catalog has %v", rows)
		}
		return strings.Contains(s.Entry("new").Detail, "withdrawn") &&
			strings.Contains(s.Entry("changed").Detail, "withdrawn")
	})
	if err := n.Agent.StoredOn(leaked, "service/new", "service/changed"); err != nil {
		t.Error(err)
	}
}
