package integration

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"regkeep/integration/cluster"
)

var kills = flag.Int("kills", 5, "times that the daemon is killed in the midst of its work")

func TestPromise5CrashAnywhere(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(append(l.tokenLogin("web"), "-grace", "100ms", "-overlap", "0s")...)
	live := []string{"web-1", "web-2"}
	for i := range 20 {
		live = append(live, fmt.Sprintf("api-%d", i))
	}
	l.Agent.RegisterPassing(first, live[2:]...)
	l.Agent.Put("/v1/agent/service/maintenance/web-2?enable=true", nil)
	l.Agent.WaitCheck("_service_maintenance:web-2", "critical")
	before := l.Agent.Catalog()

	// A kill after a random number of requests lands in every phase, however fast
	// the machine is.
	random := rand.New(rand.NewPCG(5, 5))
	requests := make(chan struct{}, 1024)
	note := func(cluster.Request) {
		select {
		case requests <- struct{}{}:
		default:
		}
	}
	l.daemon.Consul.Before("", note)
	l.vaultProxy.Before("", note)
	unrecorded := 0
	for round := range *kills {
		leaver := fmt.Sprintf("leaver-%d", round)
		l.Agent.RegisterPassing(l.ReadToken(l.sink), leaver)
		l.plantOrphan(fmt.Sprintf("orphan-%d", round))
		l.Agent.Deregister(leaver)
		for len(requests) > 0 {
			<-requests
		}
		rotate := l.StartRegkeep(nil, "rotate", "-revoke-now", "-state-dir", l.daemon.StateDir)
		for range 1 + random.IntN(70) {
			select {
			case <-requests:
			case <-time.After(time.Second):
			}
			if !rotate.Running() {
				break
			}
		}
		<-time.After(time.Duration(random.Int64N(int64(3 * time.Millisecond))))
		l.daemon.Kill()
		rotate.Wait()
		if err := l.entriesAreOnLiveTokens(); err != nil {
			t.Fatalf("kill %d: %v", round, err)
		}

		l.daemon.Start()
		l.waitFinished(live)
		// The orphan's tombstone may be being cleared. Waiting for that hides no change
		// to another row, which would keep its higher index.
		cluster.Eventually(t, fmt.Sprintf("the catalog is as before kill %d", round), func() error {
			if diff := cmp.Diff(before, l.Agent.Catalog()); diff != "" {
				return errors.New(diff)
			}
			return nil
		})
		leases := len(l.vault.Leases("web"))
		if leases > 1+unrecorded+1 {
			t.Fatalf("kill %d left %d leases, of which %d were unrecorded before", round, leases, unrecorded)
		}
		unrecorded = leases - 1
	}
	for _, request := range l.daemon.Deletes() {
		if slices.ContainsFunc(live, func(id string) bool { return containsID(request.Body, id) }) {
			t.Errorf("regkeep sent %s", request)
		}
	}
	t.Logf("%d kills, %d mints, %d leases unrecorded", *kills, l.mints(), unrecorded)
}

func (l *lead) entriesAreOnLiveTokens() error {
	for key, file := range l.Agent.Stored() {
		if file.Content["ChkType"] != nil || file.Content["Service"] != nil {
			if !l.Alive(file.Token) {
				return fmt.Errorf("%s is on a dead token", key)
			}
		}
	}
	return nil
}

// waitFinished waits until nothing is left of an interrupted rotation or cleanup.
func (l *lead) waitFinished(live []string) {
	l.t.Helper()
	cluster.Eventually(l.t, "the interrupted work is finished", func() error {
		status, token := l.daemon.WaitHealthy(), l.ReadToken(l.sink)
		if status.Current("registration").Fingerprint != token.Fingerprint() || len(status.Tokens) != 2 {
			return fmt.Errorf("the tokens are %+v", status.Tokens)
		}
		if len(l.daemon.Events("delete")) == 0 {
			return errors.New("the history has no delete")
		}
		return errors.Join(l.Agent.AllOn(token), l.Agent.ServicesAre(live...))
	})
}
