package integration

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// trial is an eager daemon beside live services, none of which it may delete.
type trial struct {
	*node
	daemon *cluster.Daemon
	ids    []string
}

func newTrial(t *testing.T, servers, services int) *trial {
	t.Helper()
	tr := &trial{node: newOrphanNode(t, servers)}
	for i := range services {
		tr.ids = append(tr.ids, fmt.Sprintf("web-%d", i))
	}
	tr.Agent.RegisterPassing(tr.token, tr.ids...)
	tr.daemon = tr.Agent.NewDaemon(tr.flags("-grace", "100ms")...)
	return tr
}

func (tr *trial) start() {
	tr.t.Helper()
	tr.daemon.Start()
	tr.daemon.WaitHealthy()
}

func (tr *trial) holdNoDeletes() {
	tr.t.Helper()
	cluster.Holds(tr.t, aWhile, "nothing is deleted", func() error { return none(tr.daemon.Deletes()) })
}

// finish shows that the daemon was able to delete all along, and that a real
// orphan is all that it ever deleted.
func (tr *trial) finish() {
	tr.t.Helper()
	if err := errors.Join(none(tr.daemon.Deletes()), tr.Agent.ServicesAre(tr.ids...)); err != nil {
		tr.t.Fatal(err)
	}
	tr.plantOrphan("orphan")
	tr.Agent.WaitServices(tr.ids...)
	for _, request := range tr.daemon.Deletes() {
		if !strings.Contains(request.Body, `"orphan"`) {
			tr.t.Errorf("regkeep sent %s", request)
		}
	}
}

func TestPromise3NoLiveEntryIsDeletedDuringReloads(t *testing.T) {
	t.Parallel()
	// Services from Consul's config files have no file to speak for them, and many
	// of them make each reload long.
	tr := newTrial(t, 1, 0)
	for i := range 200 {
		id := fmt.Sprint("configured-", i)
		tr.ids = append(tr.ids, id)
		tr.Agent.Config += fmt.Sprintf("services = [{ id = %q name = \"web\" token = %q check { ttl = \"1h\" } }]\n", id, tr.token.Secret)
	}
	tr.Agent.Reload()
	tr.Agent.WaitServices(tr.ids...)
	tr.daemon.Flags = tr.flags("-grace", "2s")
	tr.start()

	// A file event wakes the daemon, so that it looks during the reloads.
	ctx, stop := context.WithCancel(t.Context())
	var waker sync.WaitGroup
	waker.Go(func() {
		for tick := time.Tick(20 * time.Millisecond); ctx.Err() == nil; <-tick {
			if f, err := os.CreateTemp(tr.Agent.DataDir, "wake"); err == nil {
				_ = errors.Join(f.Close(), os.Remove(f.Name()))
			}
		}
	})
	defer waker.Wait()
	defer stop()
	cluster.Holds(t, 2*aWhile, "nothing is deleted", func() error {
		for range 3 {
			tr.Agent.Reload()
		}
		return none(tr.daemon.Deletes())
	})
	stop()

	tr.finish()
}

// A real reload empties the agent's lists for milliseconds. Here it lasts.
func TestPromise3NoLiveEntryIsDeletedWhileTheAgentListsNothing(t *testing.T) {
	t.Parallel()
	tr := newTrial(t, 1, 2)
	tr.start()

	tr.daemon.Consul.Answer("/v1/agent/services", http.StatusOK, "{}")
	tr.daemon.Consul.Answer("/v1/agent/checks", http.StatusOK, "{}")
	tr.daemon.Consul.Answer("/v1/agent/service/web-", http.StatusNotFound, "unknown service ID")
	tr.holdNoDeletes()
	tr.daemon.Consul.Heal()

	tr.finish()
}

func TestPromise3NoLiveEntryIsDeletedByABlindToken(t *testing.T) {
	t.Parallel()
	for _, file := range []string{"token", "cleanup-token"} {
		t.Run(file, func(t *testing.T) {
			t.Parallel()
			tr := newTrial(t, 1, 2)
			sighted := tr.ReadFile(tr.Path(file))
			tr.WriteFile(file, tr.Mint(cluster.BlindCleanupPolicy(tr.Agent.Node)).Secret)

			tr.daemon.Start()
			tr.daemon.WaitStatus("regkeep has reached the agent", func(s cluster.Status) bool { return s.Node != "" })
			tr.holdNoDeletes()
			tr.WriteFile(file, sighted)

			tr.finish()
		})
	}
}

func TestPromise3NoLiveEntryIsDeletedWithoutTheAgent(t *testing.T) {
	t.Parallel()
	tr := newTrial(t, 1, 2)
	tr.start()

	// The harder case first: the catalog can be read and written, the agent's state cannot.
	tr.daemon.Consul.Answer("/v1/agent/", http.StatusInternalServerError, "failed")
	tr.daemon.WaitProblem("consul-agent")
	tr.holdNoDeletes()
	tr.Agent.Stop()
	tr.daemon.Consul.Heal()
	tr.holdNoDeletes()
	tr.Agent.Start()
	tr.Agent.WaitSynced()
	tr.daemon.WaitHealthy()

	tr.finish()
}

func TestPromise3NoLiveEntryIsDeletedWithoutALeader(t *testing.T) {
	t.Parallel()
	tr := newTrial(t, 3, 2)
	tr.start()

	tr.Servers[1].Stop()
	tr.Servers[2].Stop()
	cluster.Eventually(t, "Consul has no leader", func() error {
		var leader string
		tr.Server().Get("/v1/status/leader", &leader)
		if leader != "" {
			return errors.New("it is " + leader)
		}
		return nil
	})
	tr.holdNoDeletes()
	tr.Servers[1].Start()
	tr.Servers[2].Start()
	tr.WaitForLeader()
	tr.daemon.WaitHealthy()

	tr.finish()
}

// Every daemon in every test is also checked for a deregistration without an ID.
func TestDeletingOrphansLeavesTheNode(t *testing.T) {
	t.Parallel()
	tr := newTrial(t, 1, 1)
	for _, id := range []string{" ", "a//b", "../web-0", "odd?#%é"} {
		tr.plantOrphan(id)
	}
	tr.Agent.WriteCatalog("Check", object{"CheckID": "lone", "Name": "lone", "ServiceID": "web-0", "Status": "critical"})

	tr.daemon.Start()

	cluster.Eventually(t, "only the live rows are left", func() error {
		if tr.Agent.Catalog().Checks["lone"] != nil {
			return errors.New("the lone check is still there")
		}
		return errors.Join(tr.Agent.ServicesAre("web-0"), tr.Agent.CheckIs("web-0-ttl", "passing"), tr.Agent.CheckIs("serfHealth", "passing"))
	})
	if deletes := tr.daemon.Deletes(); len(deletes) < 5 {
		t.Errorf("regkeep sent %v for five orphans", deletes)
	}
}
