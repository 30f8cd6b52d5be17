package tokens

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"regkeep/tokens/secret"
)

var storedTime = regexp.MustCompile(`\d{4}-\d\d-\d\dT[^"]+`)

// restartWithClockOff restarts as if the clock had been stepped while regkeep was stopped. The fake
// clock cannot step, so every stored time moves the other way.
func (r *rig) restartWithClockOff(step time.Duration) {
	r.stop()
	path := r.path("state/" + storeName)
	write(r.t, path, storedTime.ReplaceAllStringFunc(read(r.t, path), func(text string) string {
		at, err := time.Parse(time.RFC3339Nano, text)
		must(r.t, err)
		return at.Add(-step).Format(time.RFC3339Nano)
	}))
	r.start()
}

var clockSteps = []time.Duration{-48 * time.Hour, -time.Hour, -7 * time.Minute, 7 * time.Minute, 2 * time.Hour}

func TestAStepOfTheClockCostsNoLeaseAndNoLogin(t *testing.T) {
	for _, step := range clockSteps {
		rigged(t, func(r *rig) {
			r.useAppRole()
			r.leaseTTL, r.leaseMax, r.loginTTL = 10*time.Minute, year, 10*time.Minute
			r.start()
			inUse := r.rotate(false)
			r.stop()
			r.pass(8 * time.Minute)
			r.restartWithClockOff(step)
			r.pass(15 * time.Minute)
			r.wantAlive(inUse, true, "after a step of "+step.String())
			r.wantCount("logins", &r.appRoleLogins, 1, 1)
			r.wantCount("mints", &r.servers.mints, 2, 2)

			r.releaseAll()
			r.pass(59 * time.Second)
			r.wantAlive(inUse, true, "in the overlap")
			r.pass(time.Second)
			r.wantAlive(inUse, false, "after the overlap")
		})
	}
}

func TestAStepOfTheClockDuringAnOutageCostsNoLease(t *testing.T) {
	for _, step := range clockSteps {
		rigged(t, func(r *rig) {
			r.useAppRole()
			r.leaseTTL, r.leaseMax, r.loginTTL = 10*time.Minute, year, 10*time.Minute
			r.start()
			inUse := r.rotate(false)
			r.setVaultStatus(http.StatusServiceUnavailable)
			r.restartWithClockOff(step)
			r.pass(5 * time.Minute)
			r.setVaultStatus(0)
			r.pass(15 * time.Minute)
			r.wantAlive(inUse, true, "after a step of "+step.String())
			r.wantCount("logins", &r.appRoleLogins, 1, 1)
			r.wantProblems()
		})
	}
}

func TestAConsulLoginIsReplacedAfterAStepOfTheClock(t *testing.T) {
	for _, step := range clockSteps {
		rigged(t, func(r *rig) {
			r.opts.Overlap = 5 * time.Second
			r.useConsulLogin()
			r.start()
			old := r.State().Current
			r.pass(30 * time.Second)
			r.restartWithClockOff(step)
			r.releaseAll()
			r.pass(4 * time.Second)
			r.wantAlive(old, true, "in the overlap")
			r.pass(time.Second)
			r.wantAlive(old, false, "after the overlap")
			r.live(3*time.Minute, time.Second)
		})
	}
}

func TestTheServersClockCutsNoOverlap(t *testing.T) {
	rigged(t, func(r *rig) {
		created := time.Now().Add(-2 * time.Hour)
		r.life = secret.Lifetime{Created: created, Expires: created.Add(time.Minute)}
		r.opts.Overlap = 10 * time.Second
		r.useConsulLogin()
		r.start()
		old := r.rotate(false)
		r.releaseAll()
		r.pass(9 * time.Second)
		r.wantAlive(old, true, "in the overlap")
	})
}

func TestAFilesTokenThatOutlivesItsExpiryIsNotTakenForDead(t *testing.T) {
	rigged(t, func(r *rig) {
		created := time.Now().Add(-2 * time.Hour)
		r.life = secret.Lifetime{Created: created, Expires: created.Add(time.Hour)}
		r.setFile("SECRET-first", true)
		r.start()
		r.setFile("SECRET-second", true)
		if s := r.State(); len(s.Retiring) != 1 || s.Retiring[0].Dead || r.logged("clock is ahead") == 0 {
			r.t.Errorf("the state is %+v", s)
		}
	})
}

func TestARefusalFromBeforeAStepOfTheClockHoldsNoLoginBack(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.vaultStatus = http.StatusBadRequest
		r.start()
		r.stop()
		paths, _ := filepath.Glob(r.path("state/refused-login-*"))
		until := time.Now().Add(year)
		must(r.t, os.Chtimes(paths[0], until, until))
		r.setVaultStatus(0)
		r.start()
		r.wantProblems()
	})
}
