//go:build systemd

package systemd

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"time"

	"regkeep/integration/cluster"
)

// allServices has a service from Consul's configuration, one that a team registered, and one of Nomad's.
var allServices = []string{"web", "payments", "job"}

func (n *node) startBackend() {
	n.healthy.Store(true)
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if !n.healthy.Load() {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	n.t.Cleanup(backend.Close)
	n.backend = backend.URL
}

// checkScript is for Nomad's checks. Nomad sends each result to Consul, and so needs a living token.
const checkScript = `exec 3<>/dev/tcp/%s/%s
printf 'GET / HTTP/1.0\r\n\r\n' >&3
read -r _ code _ <&3
[ "$code" = 200 ] || exit 2`

func (n *node) addServices() {
	n.t.Helper()
	web := fmt.Sprintf(`service { name = "web", check { http = %q, interval = "1s" } }`, n.backend)
	n.write("/etc/consul.d/web.hcl", web)
	n.run("systemctl reload consul.service")
	n.registerAsTeam("payments")
	n.runJob("job")
}

func (n *node) runJob(name string) {
	n.t.Helper()
	host, port, _ := strings.Cut(strings.TrimPrefix(n.backend, "http://"), ":")
	n.write("/etc/check-backend", fmt.Sprintf(checkScript, host, port))
	n.nomad.RunJob(job(name))
}

// registerAsTeam registers a service under the token in the team's sink.
func (n *node) registerAsTeam(name string) {
	n.t.Helper()
	n.waitUntil("test -e /run/regkeep/payments")
	token := n.Secret("the team's token", strings.TrimSpace(n.read("/run/regkeep/payments")))
	check := cluster.JSON{"HTTP": n.backend, "Interval": "1s"}
	n.Agent.Register(cluster.Token{Secret: token}, cluster.JSON{"Name": name, "Check": check})
}

// job returns a job with one service. Nomad starts its task again soon after a reboot.
func job(name string) string {
	return fmt.Sprintf(`
job %[1]q {
  datacenters = ["dc1"]
  group "app" {
    restart {
      attempts = 100
      delay    = "1s"
    }
    task "app" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["3600"]
      }
      resources {
        cpu    = 20
        memory = 32
      }
      service {
        name = %[1]q
        check {
          type     = "script"
          command  = "/bin/bash"
          args     = ["/etc/check-backend"]
          interval = "2s"
          timeout  = "30s"
        }
      }
    }
  }
}
`, name)
}

// waitServed waits until the catalog has the services as passing, and shows that their
// health is not frozen: the catalog follows them to critical and back.
func (n *node) waitServed(services ...string) {
	n.t.Helper()
	start := time.Now()
	n.waitUntil("systemctl is-active consul.service")
	n.Agent.WaitCheck("serfHealth", "passing")
	n.changeHealth(true, services)
	n.changeHealth(false, services)
	n.changeHealth(true, services)
	n.t.Logf("%v were served, and followed their checks, after %s", services, time.Since(start).Round(time.Second))
}

func (n *node) changeHealth(healthy bool, services []string) {
	n.t.Helper()
	n.healthy.Store(healthy)
	want := "critical"
	if healthy {
		want = "passing"
	}
	for _, service := range services {
		cluster.Eventually(n.t, service+" is "+want, func() error { return n.statusesAre(service, want) })
	}
}

// statusesAre returns nil if the catalog has just these checks for a service.
func (n *node) statusesAre(service string, want ...string) error {
	var got []string
	for _, check := range n.Agent.Catalog().Checks {
		if check["ServiceName"] == service {
			got = append(got, fmt.Sprint(check["Status"]))
		}
	}
	if !slices.Equal(got, want) {
		return fmt.Errorf("the catalog has the checks of %s as %q", service, got)
	}
	return nil
}

// agentToken returns the token with which the Consul agent would start.
func (n *node) agentToken() (token cluster.Token) {
	n.t.Helper()
	var file struct {
		ACL struct{ Tokens struct{ Agent string } }
	}
	if err := json.Unmarshal([]byte(n.read(tokensFile)), &file); err != nil {
		n.t.Fatal(err)
	}
	n.Server().As(file.ACL.Tokens.Agent).Get("/v1/acl/token/self", &token)
	n.Secret("the agent's token", token.Secret)
	return token
}

// waitWell waits until regkeep reports no problem.
func (n *node) waitWell() {
	n.t.Helper()
	n.waitUntil("regkeep status")
}

// waitNoLease waits until Vault has revoked every lease of a role.
func (n *node) waitNoLease(role string) {
	n.t.Helper()
	cluster.Eventually(n.t, "the leases of "+role+" have ended", func() error {
		if len(n.vault.Leases(role)) > 0 {
			return errors.New("some are left")
		}
		return nil
	})
}
