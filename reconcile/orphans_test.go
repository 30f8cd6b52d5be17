package reconcile_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	nomadapi "github.com/hashicorp/nomad/api"

	"regkeep/integration/cluster"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/scope"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

func TestABlockedDeregistrationIsFinishedAtOnce(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"1.7.3", "1.16.4"} {
		withRig(t, version, func(r *rig) {
			r.Mint("theirs")
			r.register("theirs", "web")
			r.start()
			r.Revoke("theirs")
			since := time.Now()
			r.put("owner", "/v1/agent/service/deregister/web", "")
			r.within(500*time.Millisecond, "the row is gone", r.gone("service/web"))
			if r.wholeReadings(since) == 0 {
				t.Error("the whole node was not read for the delete")
			}
			time.Sleep(time.Minute)
			// An old agent retries for ever, and a new one should have used its own token.
			cleared, blamed := len(r.sent(since, "/v1/agent/service/register")) == 1, r.hasProblem("agent-token")()
			if cleared != (version == "1.7.3") || blamed == cleared || len(r.Entries()) > 0 {
				t.Errorf("on %s: tombstone cleared: %t, agent's token blamed: %t, left: %v", version, cleared, blamed, r.Entries())
			}
		})
	}
}

func TestARowThatTheLogKnowsNothingOfWaitsFiveSecondsAndAnOutageRestartsThem(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.start()
		r.plant("orphan")
		time.Sleep(4 * time.Second)
		r.Fail("/v1/agent/services", http.StatusInternalServerError)
		time.Sleep(500 * time.Millisecond)
		r.Fail("/v1/agent/services", 0)
		time.Sleep(5 * time.Second)
		if r.gone("service/orphan")() {
			t.Fatal("it went within the grace")
		}
		r.within(2*time.Second, "it is gone", r.gone("service/orphan"))
	})
}

// The agent loads its configuration in order, so the last checks are missing the longest.
func TestReloadsThatFollowOneAnotherCostNoConfiguredCheckItsRow(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.Configure("first", "owner")
		r.Configure("last", "owner")
		r.start()
		load := r.Unload("service:last")
		for range 30 {
			loadFirst := r.Unload("service:first")
			time.Sleep(500 * time.Millisecond)
			loadFirst()
			time.Sleep(500 * time.Millisecond)
		}
		load()
		if deletes := r.Requests("/v1/catalog/deregister"); len(deletes) > 0 {
			t.Errorf("it sent %v", deletes)
		}
	})
}

func TestAnOrphanThatKeepsComingBackIsLeftAndReported(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.start()
		for range 4 {
			r.plant("orphan")
			time.Sleep(10 * time.Second)
		}
		if r.gone("service/orphan")() || !r.hasProblem("orphan")() {
			t.Errorf("got %+v", r.last())
		}
	})
}

func TestARefusedDeleteIsReported(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.Fail("/v1/catalog/deregister", http.StatusForbidden)
		r.plant("orphan")
		r.start()
		time.Sleep(time.Minute)
		if orphans := r.last().Orphans; len(orphans) != 1 || !strings.Contains(orphans[0].Detail, "the cleanup token needs node") {
			t.Errorf("got %+v", r.last())
		}
		if tries := len(r.Requests("/v1/catalog/deregister")); tries > 6 {
			t.Errorf("%d tries in a minute", tries)
		}
	})
}

const allocation = "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee"

// finishedNomad runs the stand-in's node, and says that its one allocation is complete.
type finishedNomad struct{}

func (finishedNomad) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Query().Get("index") != "" {
		wait, _ := time.ParseDuration(r.URL.Query().Get("wait"))
		select {
		case <-r.Context().Done():
			return nil, r.Context().Err()
		case <-time.After(wait):
		}
	}
	node := fmt.Sprintf(`{"ID":"n","Status":"ready","Name":%[1]q,"Attributes":{"unique.consul.name":%[1]q,"consul.datacenter":"dc1"}}`, cluster.StandInNode)
	answer := fmt.Sprintf(`{"ID":%q,"NodeID":"n","ClientStatus":"complete"}`, allocation)
	switch {
	case r.URL.Path == "/v1/nodes":
		answer = "[" + node + "]"
	case r.URL.Path == "/v1/node/n":
		answer = node
	case strings.HasSuffix(r.URL.Path, "allocations"):
		answer = "[" + answer + "]"
	}
	w := httptest.NewRecorder()
	for name, value := range map[string]string{"X-Nomad-Index": "1", "X-Nomad-LastContact": "0", "X-Nomad-KnownLeader": "true"} {
		w.Header().Set(name, value)
	}
	_, _ = io.WriteString(w, answer)
	return w.Result(), nil
}

func TestAFinishedAllocationsServiceWaitsThirtySeconds(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		client, err := nomadapi.NewClient(&nomadapi.Config{Address: "http://nomad", HttpClient: &http.Client{Transport: finishedNomad{}}})
		if err != nil {
			t.Fatal(err)
		}
		r.options.Nomad = nomad.New(client, "n")
		r.start()
		const id = "_nomad-task-" + allocation + "-app-http"
		r.register("owner", id, "bystander")
		time.Sleep(29 * time.Second)
		if r.gone("service/" + id)() {
			t.Fatal("it went within the grace")
		}
		r.within(3*time.Second, "it is gone from the agent and the catalog", r.gone("service/"+id))
		if len(r.Entries()) != 2 {
			t.Errorf("left are %v", r.Entries())
		}
	})
}

func TestSweepListsAndThenRemovesOnlyWhatIsSelected(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("owner", "alive")
		r.plant("orphan")
		r.plant("unselected")
		sweep := orphan.Sweep{
			Consul: r.options.Consul, Registration: secret.New("token-0"), Cleanup: secret.New("cleanup"),
			Select: orphan.Selection{AllNodes: true, DeadNodes: true, IDs: scope.Globs{"orph*", "alive"}}, Progress: func(string, int, int) {},
		}
		want := func(result orphan.Result, id string, left int) {
			t.Helper()
			found, err := sweep.Run(r.t.Context())
			if err != nil || len(found.Orphans) != 1 || found.Orphans[0].Result != result || found.Orphans[0].ServiceID != id || len(r.Entries()) != left {
				t.Errorf("got %+v and %v, and left are %v", found, err, r.Entries())
			}
		}
		want(orphan.Planned, "orphan", 4)
		sweep.Apply = true
		want(orphan.Removed, "orphan", 3)
		sweep.Select = orphan.Selection{Force: true, Nodes: []string{cluster.StandInNode}}
		if _, err := sweep.Run(r.t.Context()); err == nil || len(r.Entries()) != 3 {
			t.Errorf("forcing with no ID gave %v, and left are %v", err, r.Entries())
		}
		sweep.Select.IDs = scope.Globs{"alive"}
		want(orphan.Removed, "alive", 1)
	})
}
