package integration

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestCleanupRemovesFiveOrphansAndKeepsFiveLookAlikes(t *testing.T) {
	t.Parallel()
	// By default Nomad advertises itself, and must not be taken for another cluster.
	r := newAllocRig(t, 1, `consul { auto_advertise = true }`)
	for _, job := range []string{"stopped", "collected", "held"} {
		r.nomad.Submit(cluster.ServiceJob(job))
	}
	r.nomad.RunJob(strings.Replace(cluster.ServiceJob("sick"), "/bin/true", "/bin/false", 1))
	stopped, collected, held := r.serviceOf("stopped"), r.serviceOf("collected"), r.serviceOf("held")
	r.serviceOf("sick")
	r.serviceOf("nomad-client")
	r.forget("collected", collected)
	r.nomad.StopJob("stopped")
	r.nomad.StopJob("held")
	r.leaveRow(stopped)
	r.leaveRow(collected)
	r.plantOrphan("self-registered")

	r.Agent.RegisterPassing(r.token, "failing", "resting")
	r.Agent.SetCheck(cluster.CheckID("failing"), "critical")
	r.Agent.Put("/v1/agent/service/maintenance/resting?enable=true", nil)
	r.Agent.WaitCheck(cluster.CheckID("failing"), "critical")
	r.Agent.WaitCheck("_service_maintenance:resting", "critical")
	r.strand("stranded")
	r.Agent.WriteCatalog("Check", object{"CheckID": "lone", "Name": "lone", "ServiceID": "failing", "Status": "critical"})
	r.Server().Put("/v1/catalog/register", object{"Node": "external", "Address": r.ClaimHost(),
		"Service": object{"ID": stopped, "Service": "db"}})
	r.WriteFile(r.cleanupFile, r.Mint(datacenterCleanupPolicy).Secret)
	before := r.Agent.Catalog()

	plan := r.text(3, "-all-nodes")
	wantMentions(t, plan, "found 5 orphans", "is complete", "does not know allocation", "Not checked", "no Consul agent", "-all-nodes -apply")
	r.wantNoWrites()

	r.cleanup(0, "-all-nodes", "-apply", "-token-file", r.tokenFile).want(outcomes{
		stopped: "dead-alloc removed", collected: "dead-alloc removed", held: "dead-alloc removed",
		"self-registered": "catalog-only removed", "lone": "catalog-only removed",
	})

	gone := []string{stopped, collected, held, "self-registered"}
	r.wantServices(slices.DeleteFunc(before.ServiceIDs(), func(id string) bool { return slices.Contains(gone, id) })...)
	maps.DeleteFunc(before.Checks, func(id string, check object) bool {
		return id == "lone" || slices.Contains(gone, fmt.Sprint(check["ServiceID"]))
	})
	if got, want := slices.Sorted(maps.Keys(r.Agent.Catalog().Checks)), slices.Sorted(maps.Keys(before.Checks)); !slices.Equal(got, want) {
		t.Errorf("the catalog has checks %q, want %q", got, want)
	}
	if stored := r.Agent.Stored(); stored["service/"+held].Content != nil || stored["service/stranded"].Content == nil {
		t.Errorf("the agent holds %q", slices.Sorted(maps.Keys(stored)))
	}
	var external []object
	r.Server().Get("/v1/catalog/service/db", &external)
	if len(external) != 1 {
		t.Errorf("the external node's service is %v", external)
	}
	r.cleanup(0, "-all-nodes").want(nil)
}

func TestPromise3NoLiveEntryIsDeletedOnADoubtfulNomad(t *testing.T) {
	t.Parallel()
	r := newAllocRig(t, 2, "")
	stranger := r.StartNomad(cluster.NomadOptions{ConsulAddr: r.Clients[1].URL,
		ConsulToken: r.Mint(cluster.RegistrationPolicy(r.Clients[1].Node)).Secret})
	r.nomad.Put("/v1/namespace/hidden", object{"Name": "hidden"})
	r.nomad.Submit(strings.Replace(cluster.ServiceJob("live"), "datacenters", "namespace = \"hidden\"\ndatacenters", 1))
	live := r.serviceOf("live")
	lookup := "/v1/allocation/" + allocationIn(live)
	permitted := r.env
	leavesIt := func(code int, reason string, flags ...string) {
		t.Helper()
		wantMentions(t, r.text(code, append(flags, "-apply", "-token-file", r.tokenFile)...), "found 0 orphans", "Not checked", reason, live)
		r.wantNoWrites()
		r.nomadProxy.Heal()
		r.env = permitted
	}
	says := func(status string) {
		r.nomadProxy.Answer(lookup, http.StatusOK, fmt.Sprintf(`{"ID":%q,"ClientStatus":%q}`, allocationIn(live), status))
	}

	r.env = nil
	leavesIt(0, "Nomad was not asked")
	r.useNomad("http://"+r.ClaimHost()+":14646", "")
	leavesIt(1, "no answer from Nomad")
	r.useNomad(stranger.URL, "")
	leavesIt(1, "is it the right cluster", "-include-lost")
	r.useNomad(r.nomadProxy.URL, "")
	leavesIt(1, "its token needs")
	r.useNomad(r.nomadProxy.URL, r.nomad.Mint(strings.Replace(cluster.NomadPolicy(), `"*"`, `"default"`, 1)))
	leavesIt(1, `read-job in namespace "*"`, "-include-lost")
	for _, status := range []int{http.StatusForbidden, http.StatusInternalServerError, http.StatusNotFound} {
		r.nomadProxy.Answer(lookup, status, "no")
		leavesIt(1, "Nomad answered "+strconv.Itoa(status))
	}
	for _, status := range []string{"unknown", "pending"} {
		says(status)
		leavesIt(0, strconv.Quote(status), "-include-lost")
	}
	says("lost")
	leavesIt(0, "-include-lost")
	r.Agent.Register(r.token, object{"ID": "_nomad-client-other", "Name": "nomad-client", "Address": r.ClaimHost(), "Port": 4646})
	r.nomadProxy.Answer(lookup, http.StatusNotFound, "alloc not found")
	leavesIt(1, "may be a client of another Nomad cluster")

	// The same command does delete, given a reason. The allocation runs, so Nomad's next sync would undo that.
	r.lossy.Answer("/v1/agent/service/register", http.StatusOK, "")
	says("lost")
	r.cleanup(0, "-apply", "-token-file", r.tokenFile, "-include-lost").want(outcomes{live: "dead-alloc removed"})
}

func TestCleanupJudgesOtherNodesFromNomadAndCapsAbsences(t *testing.T) {
	t.Parallel()
	r := newAllocRig(t, 2, "")
	r.nomad.Submit(cluster.ServiceJob("live"))
	r.nomad.RunJob(cluster.ServiceJob("stopped"))
	live, stopped := r.serviceOf("live"), r.serviceOf("stopped")
	r.nomad.StopJob("stopped")
	r.leaveRow(stopped)
	absent := []string{workloadID("a"), workloadID("b")}
	for _, id := range []string{absent[0], absent[1], "plain"} {
		r.plantOrphan(id)
	}
	r.consul = r.StartProxy(r.Clients[1].URL)
	r.WriteFile(r.cleanupFile, r.Mint(datacenterCleanupPolicy).Secret)

	r.cleanup(0).want(nil)
	// Knowing the local Nomad client must not hide the others.
	r.cleanup(3, "-node", r.Agent.Node, "-id", absent[0], "-nomad-node-id", cluster.UUID()).want(outcomes{absent[0]: "dead-alloc planned"})
	r.cleanup(1, "-all-nodes", "-apply", "-max-deletes", "1").
		want(outcomes{stopped: "dead-alloc removed", absent[0]: "dead-alloc capped", absent[1]: "dead-alloc capped"})
	r.wantServices(live, absent[0], absent[1], "plain")

	r.cleanup(0, "-all-nodes", "-apply", "-max-deletes", "2").
		want(outcomes{absent[0]: "dead-alloc removed", absent[1]: "dead-alloc removed"}).wantUnchecked("run cleanup on that node")
	r.wantServices(live, "plain")
}

func TestDaemonRemovesDeadAllocationsOnOneBlockingQuery(t *testing.T) {
	t.Parallel()
	r := newAllocRig(t, 1, "")
	r.nomad.Submit(cluster.ServiceJob("live"))
	r.nomad.RunJob(cluster.ServiceJob("doomed"))
	live, doomed := r.serviceOf("live"), r.serviceOf("doomed")
	d := r.Agent.NewDaemon(r.flags("-grace", "200ms", "-max-deletes", "1")...)
	d.Env = r.env
	d.Start()
	d.WaitHealthy()

	// After finding its node it only ever asks for what is newer than its last answer.
	// It repeats a query only when that has timed out, and then with a longer wait.
	list := "/v1/node/" + r.nomad.NodeID + "/allocations"
	cluster.Eventually(t, "the daemon waits on Nomad", func() error {
		if requests := r.nomadProxy.Requests(list); len(requests) < 2 {
			return fmt.Errorf("it has sent %v", requests)
		}
		return nil
	})
	cluster.Holds(t, aWhile, "one query blocks", func() error {
		requests, last, lastWait := r.nomadProxy.Requests(""), -1, time.Duration(0)
		for _, request := range requests[2:] {
			index, _ := strconv.Atoi(request.Query.Get("index"))
			wait, _ := time.ParseDuration(request.Query.Get("wait"))
			if request.Path != list || !request.Query.Has("stale") || index < last || index == last && wait <= lastWait {
				return fmt.Errorf("it has sent %v", requests)
			}
			last, lastWait = index, wait
		}
		return none(d.Deletes())
	})

	r.nomad.StopJob("doomed")
	r.Agent.WaitServices(live)
	if events := d.Events("delete"); len(events) != 1 || events[0].ID != doomed || !strings.HasPrefix(events[0].Reason, "dead-alloc") {
		t.Errorf("the history has %+v", events)
	}

	d.Stop()
	absent := []string{workloadID("a"), workloadID("b")}
	r.Agent.RegisterPassing(r.token, absent...)
	d.Start()
	d.WaitProblem("max-deletes")
	r.wantServices(live, absent[0], absent[1])
	r.Agent.Deregister(absent[0])
	r.Agent.WaitServices(live)
}

func TestParentlessSidecarsAreRemoved(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 1)
	parent := workloadID("web")
	s.Agent.RegisterPassing(s.token, parent)
	live := []string{parent, s.registerProxy(parent), s.registerProxy("not-nomads")}
	lone := s.registerProxy(workloadID("web"))
	s.Agent.WaitServices(append(live, lone)...)

	// The agent holds it, so node:write is not enough, and its row has to stay.
	refused := s.cleanup(1, "-apply").want(outcomes{lone: "parentless-sidecar failed"})
	wantMentions(t, refused.Orphans[0].Detail, `service "web-sidecar-proxy" { policy = "write" }`)
	s.wantServices(append(live, lone)...)

	s.cleanup(0, "-apply", "-token-file", s.tokenFile).want(outcomes{lone: "parentless-sidecar removed"})
	s.wantServices(live...)

	d := s.startDaemon("-grace", "200ms")
	d.WaitEvent("delete", s.registerProxy(workloadID("web")))
	s.Agent.WaitServices(live...)
}
