package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

func TestDeclaredServicesAreNotRemovedOnAbsenceAlone(t *testing.T) {
	t.Parallel()
	n := startDeclaring(t, "-max-deletes", "2")
	staysWhile := func(code, mention string) {
		t.Helper()
		cluster.Holds(t, aWhile, "every service stays", func() error {
			return n.Agent.ServicesAre("db", "web", "web-sidecar-proxy")
		})
		n.daemon.WaitStatus("a problem mentions "+mention, func(s cluster.Status) bool {
			return hasProblem(s, code, mention)
		})
	}

	t.Log("the directory is empty, as when a mount is lost")
	n.must(os.Rename(n.dir, n.dir+".away"))
	n.must(os.Mkdir(n.dir, 0o700))
	staysWhile("services-dir", "no definition file")

	t.Log("more definitions are gone than -max-deletes allows")
	n.declare("none.hcl", "services = []")
	staysWhile("max-deletes", "4 definitions")
	n.rotate()

	t.Log("what is deregistered can be put back")
	n.Agent.SetCheck("web-a", "warning")
	n.Agent.WaitCheck("web-a", "warning")
	n.daemon.WaitPass()
	n.declare("db.json", declaredDB)
	n.Agent.WaitServices("db")
	if results, details := undoResults(t, n.daemon.Run("undo", "-json", "web")); results != "agent" {
		t.Fatalf("got %s: %s", results, details)
	}
	n.Agent.WaitCheck("web-a", "warning")
	n.Agent.WaitCheck("web-b", "passing")
	n.Agent.WaitCheck("web-proxy", "passing")
	n.waitAllDeclared()
	n.Agent.WaitAllOn(n.token)
}

func TestDeclaredFileThatIsCutOffOrOfAnUnknownKindChangesNothing(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	const first, second = "service { name = \"a\" }\n", "service { name = \"b\" }\n"
	file := n.WriteFile("services/all.hcl", first+second)
	d := n.startDaemon("-services-dir", filepath.Dir(file), "-grace", "100ms")
	n.Agent.WaitServices("a", "b")

	if err := os.Truncate(file, int64(len(first))); err != nil {
		t.Fatal(err)
	}
	n.WriteFile("services/proxy.hcl", `service { name = "proxy", kind = "mesh_gateway" }`)

	cluster.Holds(t, aWhile, "the services stay as they are", func() error { return n.Agent.ServicesAre("a", "b") })
	d.WaitStatus("both files are reported", func(s cluster.Status) bool {
		return hasProblem(s, "services-dir", "cut off") && hasProblem(s, "services-dir", "kind is none of")
	})

	t.Log("a removal that is meant waits only until it can be recorded")
	d.FillDisk()
	n.WriteFile("services/proxy.hcl", "services = []")
	n.WriteFile(file, first)
	d.WaitStatus("the removal waits", func(s cluster.Status) bool { return hasProblem(s, "services-dir", "recorded") })
	n.Agent.WaitServices("a", "b")
	d.FreeDisk()
	n.Agent.WaitServices("a")
}

func TestDeclaredCheckKeepsItsStatusUnderANewIDOrType(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{}, cluster.NodeChecksPolicy)
	const check = `check { name = "is http://db up", %s }`
	n.Agent.Register(n.token, object{"Name": "bystander"})
	n.Agent.As(n.token.Secret).Put("/v1/agent/check/register",
		object{"Name": "is http://db up", "TTL": "1h", "Status": "passing"})
	declare := func(kind string) {
		n.WriteFile("services/a.hcl", fmt.Sprintf(check+`service { name = "web", check { id = "own", %[1]s } }`, kind))
	}
	declare(`ttl = "1h"`)
	d := n.startDaemon("-services-dir", n.Path("services"))
	n.Agent.WaitCheck("own", "critical")
	n.Agent.WaitCheck("is http:__db up", "passing")
	n.Agent.SetCheck("own", "passing")

	// The target answers, so a probe that comes early passes too.
	declare(fmt.Sprintf(`tcp = %q, interval = "1000h"`, startProbeTarget(t, n.Cluster).addr))

	cluster.Eventually(t, "the old checks are gone", func() error {
		if sent := d.Consul.Requests("/v1/agent/check/deregister/"); len(sent) < 2 {
			return fmt.Errorf("it has sent %v", sent)
		}
		return nil
	})
	d.WaitPass()
	n.Agent.WaitCheck("is http:__db up", "passing")
	n.Agent.WaitCheck("own", "passing")
}

func TestOnlyAnAcceptedDeclarationOwnsAnID(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{})
	mint := func(team string) cluster.Token {
		token := c.Mint(fmt.Sprintf(`service_prefix %q { policy = "write" }`, team+"-"))
		c.WriteFile(team+".token", token.Secret)
		return token
	}
	declare := func(team, text string) { c.WriteFile(team+".d/all.hcl", text) }
	const declared = `service { name = "b-declared", check { id = "b-ttl", ttl = "1h" } }`
	var settings strings.Builder
	fmt.Fprintf(&settings, "token \"cleanup\" { token_file = %q }\n",
		c.WriteFile("cleanup", c.Mint(cluster.CleanupPolicy(c.Agent.Node)).Secret))
	for _, team := range []string{"a", "b"} {
		fmt.Fprintf(&settings, "token %q {\ntoken_file = %q\nservices_dir = %q\nadopt_services = [%q]\n}\n",
			team, c.Path(team+".token"), c.Path(team+".d"), team+"-*")
	}
	mint("a")
	b, owner := mint("b"), c.Mint(cluster.RegistrationPolicy(c.Agent.Node))
	c.Agent.Register(owner, withCheck("b-adopted", "b-adopted"))
	declare("a", `service { name = "a-own" }`+declared+`service { name = "b-adopted" }`)
	declare("b", "services = []")
	d := c.Agent.StartDaemon("-config", c.WriteFile("regkeep.hcl", settings.String()), "-grace", "100ms")
	d.WaitEvent("register-failed", "b-adopted")
	d.WaitEvent("register-failed", "b-declared")

	t.Log("a refused file keeps no service from its own name")
	c.Revoke(owner)
	c.Agent.SetCheck(cluster.CheckID("b-adopted"), "critical")
	c.Agent.WaitStoredOn(b, "service/b-adopted")
	declare("b", declared)
	c.Agent.WaitStoredOn(b, "service/b-declared", "check/b-ttl")

	t.Log("nor does a refused edit of an accepted one")
	declare("a", `service { name = "a-own", connect { sidecar_service { name = "b-proxy" } } }`+declared)
	d.WaitEvent("register-failed", "a-own")
	declare("b", declared+`service { id = "a-own-sidecar-proxy", name = "b-other" }`)
	c.Agent.WaitStoredOn(mint("b"), "service/b-declared", "service/b-adopted", "service/a-own-sidecar-proxy")

	t.Log("nor does it keep a service that its owner withdraws")
	declare("b", "services = []")
	c.Agent.WaitServices("a-own", "b-adopted")
}
