package agent

import (
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"regkeep/agent/control"
	"regkeep/integration/cluster"
	"regkeep/registry"
	"regkeep/tokens/problem"
)

func TestARestartCarriesOnWithItsLease(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.register("lease-1", "web")
		r.stop()
		token, ready := r.daemon.provide(registry.RegistrationRole).Current()
		if !ready || token.Reveal() != "lease-1" {
			t.Error("the gateway has no token while it is drained")
		}
		r.start()
		r.wantWell()
		r.wantOn("web", "lease-1")
		if r.vault.Mints() != 1 {
			t.Errorf("%d tokens were minted", r.vault.Mints())
		}
	})
}

func TestAClonesLeasesAreNeitherLentNorRevoked(t *testing.T) {
	withRig(t, adoptAll, func(r *rig) {
		r.rotate(control.RotateOptions{}) // lease-1 is about to be revoked
		r.stop()
		const leases = "state/leases.json"
		r.writeFile(leases, strings.ReplaceAll(r.readFile(leases), cluster.StandInNode, "other"))
		r.strand("web")
		r.agentDown.Store(true)
		r.start()
		r.reload(adoptAll + "\noverlap = \"0s\"\nconsul_addr = \"127.0.0.1:1\"")
		time.Sleep(10 * time.Second)
		r.wantProblem(problem.ConsulAgent)
		if _, ready := r.daemon.provide(registry.RegistrationRole).Current(); ready {
			t.Error("the gateway has a token before the agent has given its name")
		}

		r.agentDown.Store(false)
		time.Sleep(2 * time.Minute)
		r.wantWell()
		r.wantOn("web", "lease-3")
		r.wantRevoked("lease-1", false)
		r.wantRevoked("lease-2", false)
		registered := r.Requests("/v1/agent/service/register")
		if slices.ContainsFunc(registered, func(one cluster.StandInRequest) bool { return one.Token == "lease-2" }) {
			t.Error("the other node's token was used")
		}
	})
}

func TestEntriesMoveOffLeasesThatDiedWhileTheDaemonWasDown(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.register("lease-1", "web")
		r.stop()
		r.Revoke("lease-1")
		r.start()
		time.Sleep(5 * time.Second)
		r.wantOn("web", "lease-2")
		r.wantWell()
	})
}

func TestARotationThatIsAskedBeforeTheLeasesAreVerifiedEndsAfterThat(t *testing.T) {
	for _, pending := range []bool{false, true} {
		withRig(t, fromVault, func(r *rig) {
			r.register("lease-1", "web")
			r.stop()
			r.Fail("/v1/agent/self", http.StatusInternalServerError)
			r.start()
			if pending { // the new token cannot be confirmed either, until its keeper has been replaced
				r.Fail("/v1/acl/", http.StatusInternalServerError)
			}
			var mending sync.WaitGroup
			defer mending.Wait()
			mending.Go(func() {
				time.Sleep(3 * time.Second)
				r.wantRevoked("lease-1", false)
				r.Fail("/v1/agent/self", 0)
				time.Sleep(7 * time.Second)
				r.Fail("/v1/acl/", 0)
			})
			rotation := r.rotate(control.RotateOptions{RevokeNow: true})
			if rotation.Entries != 1 || len(rotation.Alive) > 0 {
				t.Errorf("got %+v", rotation)
			}
			r.wantOn("web", "lease-2")
			r.wantRevoked("lease-1", true)
		})
	}
}
