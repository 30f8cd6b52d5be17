package integration

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

const (
	declaredWeb = `service {
  name = "web"
  port = 80
  checks = [
    { id = "web-a", ttl = "1h", status = "passing" },
    { id = "web-b", ttl = "1h", status = "passing" },
  ]
  connect {
    sidecar_service {
      check { id = "web-proxy", ttl = "1h", status = "passing" }
    }
  }
}`
	declaredDB = `{"service": {"name": "db"}, "checks": [
  {"name": "db-ttl", "service_id": "db", "ttl": "1h", "status": "passing"},
  {"name": "disk", "ttl": "1h", "status": "passing"}
]}`
)

// declaring is a node whose daemon has registered declaredWeb and declaredDB.
type declaring struct {
	*node
	dir    string
	daemon *cluster.Daemon
}

func startDeclaring(t *testing.T, flags ...string) *declaring {
	t.Helper()
	n := newDeclaring(t, flags...)
	n.daemon.Start()
	n.waitAllDeclared()
	n.daemon.WaitHealthy()
	return n
}

// newDeclaring does not start the daemon.
func newDeclaring(t *testing.T, flags ...string) *declaring {
	t.Helper()
	n := &declaring{node: startNode(t, cluster.Options{}, cluster.NodeChecksPolicy)}
	n.dir = n.Path("services")
	n.declare("web.hcl", declaredWeb)
	n.declare("db.json", declaredDB)
	n.daemon = n.Agent.NewDaemon(n.flags(append(flags, "-services-dir", n.dir, "-grace", "1s")...)...)
	return n
}

func (n *declaring) declare(name, text string) { n.WriteFile(filepath.Join(n.dir, name), text) }

func (n *declaring) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *declaring) waitAllDeclared() {
	n.t.Helper()
	n.Agent.WaitServices("db", "web", "web-sidecar-proxy")
	n.waitChecks("db-ttl", "disk", "web-a", "web-b", "web-proxy")
}

// waitChecks waits until the catalog has these checks, serfHealth and no others.
func (n *declaring) waitChecks(ids ...string) {
	n.t.Helper()
	want := slices.Sorted(slices.Values(append(ids, "serfHealth")))
	cluster.Eventually(n.t, "the catalog has the right checks", func() error {
		if got := slices.Sorted(maps.Keys(n.Agent.Catalog().Checks)); !slices.Equal(got, want) {
			return fmt.Errorf("it has %q, want %q", got, want)
		}
		return nil
	})
}

func (n *declaring) waitReported(mention string) {
	n.t.Helper()
	n.daemon.WaitStatus("a problem mentions "+mention, func(s cluster.Status) bool {
		return s.Code == 3 && slices.ContainsFunc(s.Problems, func(p cluster.Problem) bool {
			return p.Code == "services-dir" && strings.Contains(p.Message, mention)
		})
	})
}

func (n *declaring) holdNoWrites(since int) {
	n.t.Helper()
	cluster.Holds(n.t, aWhile, "nothing is written", func() error { return none(n.daemon.Consul.Writes()[since:]) })
}

func TestDeclaredChangesApplyByThemselves(t *testing.T) {
	t.Parallel()
	n := startDeclaring(t)
	const maintenance = "_service_maintenance:web"
	n.Agent.As(n.token.Secret).Put("/v1/agent/service/maintenance/web?enable=true", nil)
	n.Agent.SetCheck("web-a", "warning")
	n.Agent.SetCheck("disk", "warning")

	n.declare("web.hcl", `service { name = "web", port = 81, check { id = "web-a", ttl = "2h" } }`)
	n.declare("db.json", strings.ReplaceAll(declaredDB, `"ttl"`, `"notes": "edited", "ttl"`))

	n.Agent.WaitServices("db", "web")
	n.waitChecks("db-ttl", "disk", "web-a", maintenance)
	cluster.Eventually(t, "the edits show, and statuses are kept", func() error {
		catalog := n.Agent.Catalog()
		if port, notes := catalog.Services["web"]["Port"], catalog.Checks["disk"]["Notes"]; port != 81.0 || notes != "edited" {
			return fmt.Errorf("the port is %v and the notes are %q", port, notes)
		}
		return errors.Join(n.Agent.CheckIs("web-a", "warning"), n.Agent.CheckIs("disk", "warning"))
	})

	n.must(os.Remove(filepath.Join(n.dir, "db.json")))

	n.Agent.WaitServices("web")
	n.waitChecks("web-a", maintenance)
	n.daemon.WaitHealthy()
}

func TestDeclaredCheckOfAnotherTypeEndsTheOldProbe(t *testing.T) {
	t.Parallel()
	n := startDeclaring(t)
	target := startProbeTarget(t, n.Cluster)
	const file = `service { name = "api", check { %[1]s } }
check { name = "alone", %[1]s }`
	n.declare("api.hcl", fmt.Sprintf(file, `http = "http://`+target.addr+`/", interval = "1s"`))
	n.Agent.WaitCheck("service:api", "passing")
	n.Agent.WaitCheck("alone", "passing")

	n.declare("api.hcl", fmt.Sprintf(file, `ttl = "1h"`))

	cluster.Eventually(t, "the checks are TTL checks", func() error {
		if checks := n.Agent.Catalog().Checks; checks["service:api"]["Type"] != "ttl" || checks["alone"]["Type"] != "ttl" {
			return fmt.Errorf("the checks are %v", checks)
		}
		return nil
	})
	n.daemon.WaitPass()
	before := target.requests()
	cluster.Holds(t, aWhile, "the old probes have ended", func() error {
		if more := target.requests() - before; more > 2 { // each may have had one under way
			return fmt.Errorf("%d more requests came", more)
		}
		return nil
	})
	n.waitChecks("alone", "db-ttl", "disk", "service:api", "web-a", "web-b", "web-proxy")
}

func TestDeclaredServicesOutlastFaultsInTheDirectory(t *testing.T) {
	t.Parallel()
	n := startDeclaring(t)
	n.daemon.WaitPass()
	writes := len(n.daemon.Consul.Writes())

	n.declare("web.hcl", declaredWeb[:strings.Index(declaredWeb, "80")])
	n.declare("db.json", "")
	n.declare("own.hcl", "service {\n name = \"own\"\n token = \""+n.Secret("an inline token", cluster.UUID())+"\"\n}")
	n.waitReported("web.hcl:3: ")
	n.waitReported("db.json:1: ")
	n.waitReported("own.hcl:3: an inline token")
	n.holdNoWrites(writes)

	n.must(os.Rename(n.dir, n.dir+".away"))
	n.waitReported("cannot read the services directory")
	n.holdNoWrites(writes)

	n.rotate() // They are still regkeep's to move.
	n.must(os.Rename(n.dir+".away", n.dir))
	n.declare("web.hcl", declaredWeb)
	n.declare("db.json", declaredDB)
	n.must(os.Remove(filepath.Join(n.dir, "own.hcl")))
	n.daemon.WaitHealthy()
	n.waitAllDeclared()
}

func TestDeclaredServicesFollowRotationsComeBackAndRest(t *testing.T) {
	t.Parallel()
	followDeclaredServices(t, false)
}

func TestDeclaredServicesNeedNoDataDirectory(t *testing.T) {
	t.Parallel()
	followDeclaredServices(t, true)
}

func followDeclaredServices(t *testing.T, hidden bool) {
	n := newDeclaring(t)
	if hidden {
		n.daemon.HideDataDir()
	}
	waitWell := func() {
		n.daemon.WaitStatus("nothing else is wrong", func(s cluster.Status) bool {
			return s.Ready && (s.Code == 0 || hidden && len(s.Problems) == 1 && s.Problems[0].Code == "data-dir")
		})
	}
	n.daemon.Start()
	n.waitAllDeclared()
	waitWell()
	n.Agent.SetCheck("disk", "warning")

	n.rotate()
	n.Agent.WaitCheck("disk", "warning")
	for _, id := range []string{"web-a", "web-proxy", "db-ttl", "disk"} {
		n.Agent.SetCheck(id, "critical")
		n.Agent.WaitCheck(id, "critical")
	}

	n.Agent.Deregister("db")
	n.Agent.Put("/v1/agent/check/deregister/web-b", nil)
	n.Agent.WaitCheck("db-ttl", "passing") // as declared, so it is new
	n.waitAllDeclared()
	n.Agent.WaitAllOn(n.token)

	waitWell()
	n.daemon.WaitPass()
	writes := len(n.daemon.Consul.Writes())
	n.declare("web.hcl", "# The same, in other words.\n"+strings.ReplaceAll(declaredWeb, `"1h"`, `"60m"`))
	n.daemon.Stop()
	n.daemon.Start()
	waitWell()
	n.holdNoWrites(writes)
}

func TestDeclaredScriptCheckThatIsRefusedHoldsUpNothing(t *testing.T) {
	t.Parallel()
	n := startDeclaring(t)

	n.declare("a.hcl", `service { name = "a", check { args = ["true"], interval = "1s" } }`)
	n.declare("z.hcl", `service { name = "z" }`)

	n.waitReported("Scripts are disabled")
	n.Agent.WaitServices("db", "web", "web-sidecar-proxy", "z")
	n.rotate()

	n.declare("a.hcl", `service { name = "a", check { ttl = "1h" } }`)

	n.Agent.WaitServices("a", "db", "web", "web-sidecar-proxy", "z")
	n.daemon.WaitHealthy()
}

func TestDeclaredServiceLeavesAfterARefusedEditWithACLsOff(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{NoACLs: true})
	file := c.WriteFile("services/a.hcl", `service { name = "a" }`)
	d := c.Agent.StartDaemon("-services-dir", filepath.Dir(file), "-grace", "1s")
	c.Agent.WaitServices("a")
	c.WriteFile(file, `service { name = "a", check { args = ["true"], interval = "1s" } }`)
	d.WaitProblem("services-dir")

	c.WriteFile(file, "services = []")

	cluster.Eventually(t, "the service is deregistered", func() error {
		if _, kept := c.Agent.Stored()["service/a"]; kept {
			return errors.New("the agent still holds it")
		}
		return nil
	})
}
