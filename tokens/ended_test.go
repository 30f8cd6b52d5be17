package tokens

import (
	"net/http"
	"testing"
	"time"
)

func TestEveryTokenThatOutlivesItsRevocationIsReported(t *testing.T) {
	rigged(t, func(r *rig) {
		const lost = 100
		r.inMemory, r.leaseTTL, r.leaseMax = true, year, year
		r.start()
		go r.store.WatchEnded(r.t.Context(), r.servers)
		for range lost {
			r.with(func() { r.known[r.State().Current.Reveal()] = true }) // Vault has lost its lease
			r.rotate(true)
			r.releaseAll()
		}
		r.pass(5 * time.Second)
		if got := len(r.store.Revived()); got != lost || r.logged("history revoke") > 0 {
			t.Errorf("%d of %d are reported, and the history has %d as revoked", got, lost, r.logged("history revoke"))
		}

		r.with(func() { clear(r.known) })
		r.pass(time.Minute)
		r.rotate(true)
		r.releaseAll()
		if list, _ := r.store.ended(); len(r.store.Revived()) > 0 || len(list) != maxEnded {
			t.Errorf("after their deletion %d are reported, and %d remembered", len(r.store.Revived()), len(list))
		}
	})
}

func TestARevocationThatConsulHasNotConfirmedIsRecordedAsSuch(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		r.rotate(true)
		r.releaseAll()
		r.rotate(true)
		r.setConsulDown(true)
		r.releaseAll()
		if revoked, unconfirmed := r.logged("history revoke"), r.logged("asked to confirm it"); revoked != 2 || unconfirmed == 0 {
			t.Errorf("%d are recorded as revoked, and %d lines say that Consul was not asked", revoked, unconfirmed)
		}
	})
}

func TestATokenThatASealedVaultIsYetToRevokeIsNotCalledRevived(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		go r.store.WatchEnded(r.t.Context(), r.servers)
		r.rotate(false)
		r.setVaultStatus(http.StatusServiceUnavailable)
		r.releaseAll()
		r.pass(2 * time.Hour)
		if revived := r.store.Revived(); len(revived) > 0 {
			t.Errorf("while Vault is sealed: %v", revived)
		}

		r.setVaultStatus(0)
		r.pass(10 * time.Minute)
		r.releaseAll()
		r.wantProblems()
	})
}

func TestACurrentTokenIsFoundDeadSoonAfterItsLeaseHasEnded(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		token := r.State().Current
		r.setVaultStatus(http.StatusServiceUnavailable)
		r.pass(time.Hour + 2*time.Second)
		r.wantCurrent(token)
		r.kill(token)
		r.pass(3 * time.Second)
		if !r.State().Dead {
			t.Error("it is not known to be dead")
		}
	})
}
