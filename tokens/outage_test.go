package tokens

import (
	"net/http"
	"testing"
	"time"
)

func (r *rig) setVaultStatus(status int) {
	r.with(func() { r.vaultStatus, r.sealed = status, status == http.StatusServiceUnavailable })
}

func TestADeadTokenEndsTheBackoffOfAnOutage(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.leaseTTL, r.leaseMax, r.loginTTL, r.loginMax = time.Minute, time.Minute, time.Minute, time.Minute
		r.start()
		for range 3 { // a backoff may be about to end by chance
			r.setVaultStatus(http.StatusServiceUnavailable)
			r.pass(10 * time.Minute)
			r.setVaultStatus(0)
			r.Suspect()
			r.pass(time.Second)
			r.wantAlive(r.State().Current, true, "a second after its death was seen")
		}
	})
}

func TestOneAnswerEndsTheBackoffOfEveryService(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.leaseTTL, r.leaseMax, r.loginTTL, r.loginMax = time.Minute, time.Minute, time.Minute, time.Minute
		r.inMemory = true
		pool := r.startPool()
		pool.Want(manyServices(100))
		r.pass(10 * time.Second)
		r.setVaultStatus(http.StatusServiceUnavailable)
		r.pass(4 * time.Minute)
		r.with(func() { r.servers.requests = 0 })
		r.pass(time.Minute)
		r.wantCount("requests in a minute of the outage", &r.servers.requests, 5, 24)

		r.setVaultStatus(0)
		pool.Keepers()[0].Suspect()
		r.pass(time.Second)
		r.wantPoolAlive(pool, "a second after one death was seen")
	})
}
