package agent

import (
	"net/http"
	"testing"
	"time"
)

func TestALeaseWithoutEntriesIsKeptUntilTheLeaderConfirmsThat(t *testing.T) {
	withRig(t, fromVault+`rotate_every = "5m"`, func(r *rig) {
		r.Fail("/v1/catalog/", http.StatusInternalServerError)
		time.Sleep(8 * time.Minute)
		if _, revoked := r.vault.Revocation("lease-1"); revoked || r.current() != "lease-2" {
			t.Fatalf("it was revoked without a full sync, or the current token is %s", r.current())
		}
		r.Fail("/v1/catalog/", 0)
		time.Sleep(90 * time.Second)
		if _, revoked := r.vault.Revocation("lease-1"); !revoked {
			t.Error("it was not revoked after one")
		}
	})
}
