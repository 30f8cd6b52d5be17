package agent

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"

	"regkeep/agent/control"
)

func TestALeaseIsRevokedAfterItsMovesAndTheOverlap(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		for i := range 100 {
			r.register("lease-1", fmt.Sprint("web-", i))
		}
		rotation := r.rotate(control.RotateOptions{})
		if !rotation.Changed || rotation.Entries != 100 || len(r.EntriesOn("lease-2")) != 200 {
			t.Errorf("got %+v", rotation)
		}
		time.Sleep(58 * time.Second)
		if _, revoked := r.vault.Revocation("lease-1"); revoked {
			t.Error("it was revoked within the overlap")
		}
		time.Sleep(4 * time.Second)
		if _, revoked := r.vault.Revocation("lease-1"); !revoked || r.daemon.Status().Troubled() {
			t.Errorf("it was not revoked, or the status is %+v", r.daemon.Status())
		}
		for _, want := range []string{
			"regkeep_moves_total 100", `regkeep_entries{state="ok"} 100`, "regkeep_race_guard_real_time 0",
		} {
			if _, page := r.get("/metrics"); !strings.Contains(page, want) {
				t.Errorf("the metrics lack %s", want)
			}
		}
	})
}

func TestAnExcludedEntryKeepsItsLeaseUntilThatIsForced(t *testing.T) {
	withRig(t, fromVault+`exclude = "legacy"`, func(r *rig) {
		r.register("lease-1", "legacy")
		r.register("lease-1", "web")
		rotation := r.rotate(control.RotateOptions{RevokeNow: true})
		if len(rotation.Kept) != 1 || len(rotation.Holding) != 1 || rotation.Holding[0].ID != "legacy" {
			t.Errorf("got %+v", rotation)
		}
		time.Sleep(10 * time.Minute)
		if _, revoked := r.vault.Revocation("lease-1"); revoked {
			t.Error("it was revoked")
		}
		r.rotate(control.RotateOptions{RevokeNow: true, Force: true})
		if entries, _ := r.vault.Revocation("lease-1"); len(entries) != 2 {
			t.Errorf("at its revocation it had %v", entries)
		}
	})
}

func TestARevokedTokenIsReplacedAndItsEntriesMove(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.register("lease-1", "web")
		time.Sleep(time.Minute)
		r.Revoke("lease-1")
		time.Sleep(3 * time.Second)
		if len(r.EntriesOn("lease-2")) != 2 || r.daemon.Status().Troubled() {
			t.Errorf("got %v and %+v", r.Entries(), r.daemon.Status())
		}
	})
}

func TestAnOutageShowsInReadinessAndNotInLiveness(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.Fail("/v1/agent/", http.StatusInternalServerError)
		time.Sleep(10 * time.Minute)
		live, _ := r.get("/healthz")
		ready, why := r.get("/readyz")
		if live != http.StatusOK || ready != http.StatusServiceUnavailable || !strings.Contains(why, "consul-agent") {
			t.Errorf("got %d, and %d: %s", live, ready, why)
		}
		r.Fail("/v1/agent/", 0)
		time.Sleep(2 * time.Second)
		if ready, why := r.get("/readyz"); ready != http.StatusOK {
			t.Errorf("after it: %s", why)
		}
	})
}

// Owners register under the current token, or under the one that it has just replaced.
func TestInAnyOrderOfEventsNoLeaseIsRevokedUnderAnEntry(t *testing.T) {
	for seed := range uint64(3) {
		withRig(t, fromVault+"rotate_every = \"10s\"\noverlap = \"2s\"", func(r *rig) {
			random := rand.New(rand.NewPCG(seed, 5))
			for range 100 {
				token, id := r.current(), fmt.Sprint("web-", random.IntN(8))
				time.Sleep(time.Duration(random.IntN(1200)) * time.Millisecond)
				switch random.IntN(4) {
				case 0:
					r.Do("owner", http.MethodPut, "/v1/agent/service/deregister/"+id, "")
				case 1:
					r.Do("owner", http.MethodPut, "/v1/agent/check/fail/service:"+id, "")
				default:
					r.register(token, id)
				}
			}
			time.Sleep(15 * time.Second)
			if r.vault.Mints() < 5 {
				t.Errorf("seed %d: only %d leases were minted", seed, r.vault.Mints())
			}
			for i := range r.vault.Mints() {
				entries, revoked := r.vault.Revocation(fmt.Sprint("lease-", i+1))
				if len(entries) > 0 || !revoked && i < r.vault.Mints()-2 {
					t.Errorf("seed %d: lease-%d was revoked: %t, under %v", seed, i+1, revoked, entries)
				}
			}
			for key, e := range r.Entries() {
				if e.AtAgent != e.InCatalog {
					t.Errorf("seed %d: %s is %+v", seed, key, e)
				}
			}
		})
	}
}
