package integration

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"regkeep/integration/cluster"
)

// registerSidecar registers api-1 with a Connect sidecar, and waits for its checks to settle.
func (n *node) registerSidecar() {
	n.t.Helper()
	host := n.ClaimHost() // Nothing listens where the sidecar's default check probes.
	n.Agent.Register(n.token, object{
		"ID": "api-1", "Name": "api", "Address": host, "Port": 9090,
		"Check": object{"CheckID": "api-ttl", "TTL": "1h", "Status": "passing"},
		"Connect": object{"SidecarService": object{"Proxy": object{
			"LocalServiceAddress": host,
			"Upstreams":           []object{{"DestinationName": "db", "LocalBindPort": 9191}},
		}}},
	})
	n.Agent.WaitCheck("service:api-1-sidecar-proxy:1", "critical")
	n.Agent.WaitCheck("service:api-1-sidecar-proxy:2", "passing")
}

// registerEveryKind registers a service with every field and every kind of
// check that Consul 1.7 has, but for Docker, and a node-level check.
func (n *node) registerEveryKind() {
	n.t.Helper()
	header := n.Secret("a check's header", cluster.UUID())
	app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Key") != header || r.Method != http.MethodPost {
			w.WriteHeader(http.StatusForbidden)
		}
	}))
	n.t.Cleanup(app.Close)
	n.Agent.Register(n.token, object{
		"ID": "web-1", "Name": "web", "Address": "127.0.0.1", "Port": 8080,
		"Tags": []string{"b", "a"}, "Meta": object{"k": "v"}, "Weights": object{"Passing": 5, "Warning": 2},
		"TaggedAddresses": object{"wan": object{"Address": "127.0.0.2", "Port": 80}},
		"Checks": []object{
			{
				"CheckID": "http", "Name": "front page", "HTTP": app.URL, "Method": "POST", "Body": "{}",
				"Header": object{"X-Key": []string{header}}, "Interval": "1s", "Timeout": "30s", "TLSSkipVerify": true,
				"SuccessBeforePassing": 2, "FailuresBeforeCritical": 3, "DeregisterCriticalServiceAfter": "90m",
			},
			{"CheckID": "tcp", "TCP": app.Listener.Addr().String(), "Interval": "1s", "Timeout": "30s"},
			{"CheckID": "grpc", "GRPC": n.ClaimHost() + ":1/web", "Interval": "10s"},
			{"CheckID": "script", "Args": []string{"/bin/true"}, "Interval": "1s"},
			{"CheckID": "alias", "AliasService": "api-1"},
			{"TTL": "1h", "Notes": "has no ID of its own"},
		},
	})
	n.Agent.SetCheck("service:web-1:6", "warning")
	n.Agent.As(n.token.Secret).Put("/v1/agent/check/register", object{"ID": "disk", "Name": "disk space", "TTL": "1h", "Status": "passing"})
	for _, id := range []string{"http", "tcp", "script", "alias", "disk"} {
		n.Agent.WaitCheck(id, "passing")
	}
	n.Agent.WaitCheck("service:web-1:6", "warning")
}

func TestPromise2InvisibleMoves(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{Config: map[string]string{"client-1": "enable_script_checks = true"}}, cluster.NodeChecksPolicy)
	n.registerSidecar()
	n.registerEveryKind()
	n.Agent.RegisterPassing(n.token, "odd id/with?#%é")
	before := takeSnapshot(n.Agent)
	d := n.startDaemon()

	n.rotate()
	n.rotate()

	cluster.Holds(t, aWhile, "nothing has changed", func() error { return takeSnapshot(n.Agent).sameAs(before) })
	d.WaitHealthy()
	n.Agent.SetCheck("disk", "critical")
	n.Agent.WaitCheck("disk", "critical")
}

func TestSidecarLeavesWithItsParentAfterAMove(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.registerSidecar()
	d := n.startDaemon()
	n.rotate()
	d.WaitHealthy()
	d.Stop() // Consul has to do this by itself.

	n.Agent.Deregister("api-1")

	n.Agent.WaitServices()
	if stored := n.Agent.Stored(); len(stored) != 0 {
		t.Errorf("the agent still has %v", stored)
	}
}

func TestMaintenanceModeHoldsThroughAMoveAndCanEnd(t *testing.T) {
	t.Parallel()
	const check = "_service_maintenance:web-1"
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	n.Agent.As(n.token.Secret).Put("/v1/agent/service/maintenance/web-1?enable=true&reason=upgrade", nil)
	n.Agent.WaitCheck(check, "critical")
	before := takeSnapshot(n.Agent)
	n.startDaemon()

	n.rotate()

	cluster.Holds(t, aWhile, "the service is in maintenance", func() error { return takeSnapshot(n.Agent).sameAs(before) })

	// The maintenance check is still on the dead token, which blocks this before Consul 1.15.
	n.Agent.As(n.token.Secret).Put("/v1/agent/service/maintenance/web-1?enable=false", nil)
	cluster.Eventually(t, "maintenance has ended in the catalog", func() error {
		if n.Agent.Catalog().Checks[check] != nil {
			return errors.New("its check is still there")
		}
		return n.Agent.CheckIs("web-1-ttl", "passing")
	})
}

// registerOverridable registers web-1, whose tags others may change in the catalog.
func (n *node) registerOverridable() {
	n.t.Helper()
	n.Agent.Register(n.token, object{"ID": "web-1", "Name": "web", "Tags": []string{"original"}, "EnableTagOverride": true})
	n.Agent.WaitServices("web-1")
}

func (n *node) overrideTag(tag string) {
	n.t.Helper()
	row := n.Agent.Catalog().Services["web-1"]
	row["Tags"] = []string{tag}
	n.Agent.WriteCatalog("Service", row)
}

func (n *node) tagIs(tag string) error {
	if got := fmt.Sprint(n.Agent.Catalog().Services["web-1"]["Tags"]); got != "["+tag+"]" {
		return fmt.Errorf("the catalog has tags %s, want [%s]", got, tag)
	}
	return nil
}

func TestMoveKeepsOverriddenTags(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.registerOverridable()
	n.startDaemon()
	n.overrideTag("primary")

	n.rotate()

	cluster.Holds(t, aWhile, "the other writer's tag stands", func() error { return n.tagIs("primary") })
}

func TestUnmovableCheckHoldsUpNothingElse(t *testing.T) {
	t.Parallel()
	n := newNode(t) // Its tokens may not write node-level checks.
	privileged := n.Mint(cluster.NodeChecksPolicy(n.Agent.Node))
	n.Agent.As(privileged.Secret).Put("/v1/agent/check/register", object{"ID": "disk", "Name": "disk", "TTL": "1h", "Status": "passing"})
	n.Agent.RegisterPassing(privileged, "web-1")
	n.Agent.WaitCheck("disk", "passing")
	n.Revoke(privileged)

	d := n.startDaemon("-adopt", "*")

	d.WaitStatus("the service has moved and the check is stranded", func(s cluster.Status) bool {
		return s.Entry("web-1").Token == n.token.Fingerprint() && s.Entry("disk").State == "stranded" && s.Code == 3
	})
	if _, kept := n.Agent.Stored()["check/disk"]; !kept {
		t.Error("the refused move removed the check")
	}
}
