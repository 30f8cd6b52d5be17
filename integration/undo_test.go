package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"regkeep/integration/cluster"
)

// plantRichOrphan writes rows that use as many fields as the catalog has.
func (n *node) plantRichOrphan(id string) {
	n.t.Helper()
	n.Server().Put("/v1/catalog/register", object{
		"Node": n.Agent.Node, "SkipNodeUpdate": true,
		"Service": object{
			"ID": id, "Service": "web-proxy", "Kind": "connect-proxy", "Port": 21000, "Address": "192.0.2.1", "Tags": []string{"a", "é"}, "Meta": object{"k": "v"},
			"Weights": object{"Passing": 3, "Warning": 2}, "EnableTagOverride": true, "TaggedAddresses": object{"wan": object{"Address": "192.0.2.2", "Port": 1}},
			"Proxy": object{"DestinationServiceName": "web", "Config": object{"x": "y"}, "Upstreams": []object{{"DestinationName": "db", "LocalBindPort": 1}}},
		},
		"Checks": []object{
			{"CheckID": id + "-a", "Name": "a", "ServiceID": id, "Status": "warning", "Notes": "notes", "Output": "out\nput"},
			{"CheckID": id + "-b", "Name": "b", "ServiceID": id, "Status": "passing", "Definition": object{"HTTP": "http://192.0.2.1/", "Interval": "10s"}},
		},
	})
}

// rows returns the node's services and checks, without their indexes.
func (n *node) rows() map[string]object {
	catalog, rows := n.Agent.Catalog(), map[string]object{}
	for kind, byID := range map[string]map[string]object{"service/": catalog.Services, "check/": catalog.Checks} {
		for id, row := range byID {
			delete(row, "CreateIndex")
			delete(row, "ModifyIndex")
			rows[kind+id] = row
		}
	}
	return rows
}

func (n *node) wantRows(want map[string]object) {
	n.t.Helper()
	if diff := cmp.Diff(want, n.rows()); diff != "" {
		n.t.Errorf("the rows differ (-before +after):\n%s", diff)
	}
}

// undoResults returns the result of each orphan, and the details. It expects exit code 3 if
// and only if one of them is transient.
func undoResults(t *testing.T, result cluster.Result) (results, details string) {
	t.Helper()
	var out struct {
		Undone []struct {
			Result, Detail string
			Transient      bool
		}
	}
	if err := json.Unmarshal([]byte(result.Stdout), &out); err != nil {
		t.Fatalf("regkeep undo: %s", result)
	}
	code := 0
	for _, one := range out.Undone {
		results, details = strings.TrimSpace(results+" "+one.Result), details+one.Detail
		if one.Transient || one.Result == "catalog" {
			code = 3
		}
	}
	if result.Code != code || strings.Contains(results, "failed") {
		t.Fatalf("regkeep undo: want exit code %d, got %s", code, result)
	}
	return results, details
}

func TestUndoPutsBackWhatTheDaemonDeleted(t *testing.T) {
	t.Parallel()
	n := newOrphanNode(t, 1)
	n.plantRichOrphan("odd/id ?")
	before := n.rows()
	d := n.Agent.NewDaemon(n.flags("-grace", "1s", "-overlap", "0s")...)

	t.Log("it is killed once the delete is made, before it hears of that")
	started := make(chan *cluster.Command, 1)
	d.Consul.After("/v1/catalog/deregister", func(cluster.Request) { (<-started).Signal(syscall.SIGKILL) })
	d.Start()
	started <- d.Command
	d.Wait()
	d.Consul.Heal()
	n.Agent.WaitServices()
	d.Start()
	d.WaitHealthy()
	policy := n.CreatePolicy(n.policy)
	for range 100 {
		var token cluster.Token
		n.Server().Must(http.MethodPut, "/v1/acl/token", object{"Policies": []object{{"Name": policy}}}, &token)
		n.setToken(token)
		d.WaitStatus("the token is current", func(s cluster.Status) bool { return s.Current("registration").Fingerprint == token.Fingerprint() })
	}
	if list := d.Run("undo"); list.Code != 0 || !strings.Contains(list.Stdout, "odd/id ?") {
		t.Errorf("regkeep undo: %s", list)
	}

	if results, details := undoResults(t, d.Run("undo", "-json", "odd/id ?")); results != "catalog" || !strings.Contains(details, "removes it again") {
		t.Errorf("got %s: %s", results, details)
	}
	n.wantRows(before)

	t.Log("it is left alone, also after a restart")
	d.Kill()
	d.Start()
	d.WaitHealthy()
	cluster.Holds(t, 3*time.Second, "it stays", func() error { return n.Agent.ServicesAre("odd/id ?") })

	t.Log("a newer registration is not overwritten")
	n.Agent.Register(n.token, object{"ID": "odd/id ?", "Name": "newer"})
	cluster.Eventually(t, "the newer one is in the catalog", func() error {
		if n.rows()["service/odd/id ?"]["Service"] != "newer" {
			return errors.New("the old one is")
		}
		return nil
	})
	if results, _ := undoResults(t, d.Run("undo", "-json", "odd/id ?")); results != "exists" || n.rows()["service/odd/id ?"]["Service"] != "newer" {
		t.Errorf("got %s, and %v", results, n.rows())
	}
	if result := d.Run("undo", "never"); result.Code != 1 {
		t.Errorf("an unknown ID: %s", result)
	}
}

func TestUndoRegistersAtTheAgentWhatItHeld(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	nomad := n.StartNomad(cluster.NomadOptions{ConsulToken: n.Mint(cluster.BlindCleanupPolicy(n.Agent.Node)).Secret})
	id := "_nomad-task-" + cluster.UUID() + "-app-web"
	service := withCheck(id, "web")
	service["Connect"] = object{"SidecarService": object{"Check": object{"CheckID": "proxy-ttl", "TTL": "1h"}}}
	n.Agent.Register(n.token, service)
	n.Agent.Put("/v1/agent/check/update/"+cluster.CheckID(id), object{"Status": "warning", "Output": "slow"})
	n.Agent.WaitCheck(cluster.CheckID(id), "warning")
	n.Agent.WaitCheck("proxy-ttl", "critical")
	before := n.rows()
	d := n.Agent.NewDaemon(n.flags("-grace", "1s", "-nomad-addr", nomad.URL)...)
	// The daemon's look at the agent after its delete is held up, so that the undo could get in before it.
	var held atomic.Bool
	undone := make(chan struct{})
	d.Consul.Before("/v1/agent/services", func(cluster.Request) {
		if len(d.Deletes()) > 0 && held.CompareAndSwap(false, true) {
			select {
			case <-undone:
			case <-time.After(time.Second):
			}
		}
	})
	d.Start()
	n.Agent.WaitServices()
	cluster.Eventually(t, "the daemon looks at the agent again", func() error {
		if !held.Load() {
			return errors.New("it has not")
		}
		return nil
	})

	if results, _ := undoResults(t, d.Run("undo", "-json", id)); results != "agent" {
		t.Errorf("got %s", results)
	}
	close(undone)

	n.Agent.WaitCheck(cluster.CheckID(id), "warning")
	n.wantRows(before)
	cluster.Holds(t, 3*time.Second, "it stays", func() error { return n.Agent.ServicesAre(id, id+"-sidecar-proxy") })
	if err := errors.Join(n.Agent.AllOn(n.token), none(d.Consul.Requests("/v1/catalog/register"))); err != nil {
		t.Error(err)
	}
}

func TestUndoGivesWayToAnOwnerWhoRegistersMeanwhile(t *testing.T) {
	t.Parallel()
	const register = "/v1/agent/service/register"
	n := newNode(t)
	nomad := n.StartNomad(cluster.NomadOptions{ConsulToken: n.Mint(cluster.BlindCleanupPolicy(n.Agent.Node)).Secret})
	mended, lost := "_nomad-task-"+cluster.UUID()+"-app-web", "_nomad-task-"+cluster.UUID()+"-app-web"
	n.Agent.RegisterPassing(n.token, mended)
	n.Agent.RegisterPassing(n.token, lost)
	d := n.Agent.NewDaemon(n.flags("-grace", "1s", "-nomad-addr", nomad.URL)...)
	d.Start()
	n.Agent.WaitServices()
	owner := n.Agent.As(n.Mint(n.policy).Secret)
	undoInARace := func(id string, afterOwner func()) cluster.Result {
		var once sync.Once
		d.Consul.Before(register, func(cluster.Request) {
			once.Do(func() {
				if err := owner.Do(http.MethodPut, register, object{"ID": id, "Name": "web", "Port": 1}, nil); err != nil {
					t.Error(err)
				}
				afterOwner()
			})
		})
		defer d.Consul.Heal()
		return d.Run("undo", "-json", id)
	}

	if results, _ := undoResults(t, undoInARace(mended, func() {})); results != "exists" || n.rows()["service/"+mended]["Port"] != 1.0 {
		t.Errorf("got %s, and %v", results, n.rows())
	}

	t.Log("if the owner's write cannot be put back, undo does not say that it stands")
	result := undoInARace(lost, func() { d.Consul.Answer(register, http.StatusInternalServerError, "no repair") })
	if result.Code == 0 || !strings.Contains(result.Stdout, `"failed"`) {
		t.Errorf("regkeep undo: %s", result)
	}
}

func TestUndoPutsBackWhatACleanupDeleted(t *testing.T) {
	t.Parallel()
	n := newOrphanNode(t, 1)
	n.plantRichOrphan("proxy")
	n.Agent.WriteCatalog("Check", object{"CheckID": "disk", "Name": "disk", "Status": "critical"})
	n.Agent.RegisterPassing(n.token, "held")
	before := n.rows()
	proxy := n.StartProxy(n.Agent.URL)
	start := func(command string, flags ...string) *cluster.Command {
		return n.StartRegkeep(nil, append([]string{command, "-consul-addr", proxy.URL, "-state-dir", n.Path("no state"), "-json"}, n.flags(flags...)...)...)
	}

	output := start("cleanup", "-apply", "-grace", "0s").Result()
	n.Agent.WaitServices("held")
	saved := n.WriteFile("saved.json", "\ufeff"+strings.ReplaceAll(output.Stdout, "\n", "\r\n"))
	for _, want := range []string{"catalog catalog", "exists exists"} {
		if results, _ := undoResults(t, start("undo", "-from", saved).Result()); results != want {
			t.Errorf("got %s, want %s", results, want)
		}
		n.wantRows(before)
	}

	t.Log("a cleanup that is killed in its delete has recorded it")
	started := make(chan *cluster.Command, 1)
	proxy.After("/v1/agent/service/deregister/", func(cluster.Request) { (<-started).Signal(syscall.SIGKILL) })
	killed := start("cleanup", "-apply", "-force", "-node", n.Agent.Node, "-id", "held")
	started <- killed
	killed.Wait()
	proxy.Heal()
	n.Agent.WaitServices("proxy")
	files, _ := filepath.Glob(n.Path(".cache/regkeep/regkeep-undo-*.json"))
	if len(files) != 2 || !strings.Contains(output.Stdout, files[0]) {
		t.Fatalf("the records are %v", files)
	}
	if results, _ := undoResults(t, start("undo", "-from", files[1]).Result()); results != "catalog" {
		t.Errorf("got %s", results)
	}
	n.Agent.WaitCheck(cluster.CheckID("held"), "passing")
	n.wantRows(before)

	for text, code := range map[string]int{output.Stdout[:len(output.Stdout)/2]: 2, `{}`: 2, `{"orphans": [{"node": "client-1", "service_id": "x", "row": {"ID": "held"}}]}`: 1} {
		if result := start("undo", "-from", n.WriteFile("bad.json", text)).Result(); result.Code != code {
			t.Errorf("from %.50q: %s", text, result)
		}
	}
}

func TestUndoPutsBackADeadNode(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{Clients: 2})
	dead := &node{Cluster: c, t: t}
	c.Agent = c.Clients[1]
	c.Agent.RegisterPassing(cluster.Token{Secret: c.Root}, "web")
	c.Agent.Fail()
	before := dead.rows()
	run := func(args ...string) cluster.Result {
		token := c.Mint(c.Init("policy-registration", "-node-checks"))
		return c.StartRegkeep([]string{"CONSUL_HTTP_TOKEN=" + token.Secret}, append(args, "-consul-addr", c.Clients[0].URL, "-json")...).Result()
	}
	saved := c.WriteFile("saved.json", run("cleanup", "-dead-nodes", "-node", c.Agent.Node, "-grace", "0s", "-apply").Stdout)
	c.Agent.WaitServices()

	if results, _ := undoResults(t, run("undo", "-from", saved)); results != "catalog" {
		t.Errorf("got %s", results)
	}

	dead.wantRows(before)
}

func TestUndoLeavesNothingOnALeaseThatEndsWithIt(t *testing.T) {
	t.Parallel()
	n := newNamedNode(t)
	n.add("cleanup", time.Hour, "")
	n.add("registration", time.Hour, fmt.Sprintf("token_sink = %q", n.Path("registration.sink")), "-service", "web")
	d := n.start()
	n.register(n.sink(d, "registration"), "web")
	flags := []string{"-config", n.config, "-consul-addr", n.Agent.URL, "-json"}
	dryRun := n.WriteFile("dry-run.json", d.Run("cleanup", append(flags, "-force", "-node", n.Agent.Node, "-id", "web")...).Stdout)
	var removed struct {
		File string `json:"undo_file"`
	}
	if result := d.Run("cleanup", append(flags, "-force", "-node", n.Agent.Node, "-id", "web", "-apply")...); json.Unmarshal([]byte(result.Stdout), &removed) != nil {
		t.Fatal(result)
	}
	if result := d.Run("undo", append(flags, "-from", dryRun)...); result.Code != 2 {
		t.Errorf("from a run that deleted nothing: %s", result)
	}

	if results, _ := undoResults(t, d.Run("undo", append(flags, "-from", removed.File)...)); results != "agent" {
		t.Errorf("got %s", results)
	}

	if role := n.roleOf(n.Agent.Stored()["service/web"].Token); role != "registration" {
		t.Errorf("it is on a token of %q", role)
	}
}
