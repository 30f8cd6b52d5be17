package tokens

import (
	"context"
	"fmt"
	"testing"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// stall makes the requests whose paths begin with one of the prefixes take a while.
func (r *rig) stall(takes time.Duration, prefixes ...string) {
	r.with(func() {
		r.stalled = map[string]time.Duration{}
		for _, prefix := range prefixes {
			r.stalled[prefix] = takes
		}
	})
}

// rotateSoon asks for a rotation, and does not wait for it.
func (r *rig) rotateSoon(k *Keeper) {
	go func() { _, _ = k.Rotate(r.t.Context(), false) }()
}

func (r *rig) wantPoolAlive(pool *Pool, when string) {
	r.t.Helper()
	for _, k := range pool.Keepers() {
		if !r.alive(k.State().Current) {
			r.t.Fatalf("%s: %s has no living token", when, k.Role())
		}
	}
}

func TestASlowMintIsWaitedForWhileRenewalsGoOn(t *testing.T) {
	rigged(t, func(r *rig) {
		r.leaseTTL = 10 * time.Second
		r.start()
		first := r.State().Current
		r.stall(45*time.Second, credsPath)
		r.rotateSoon(r.Keeper)
		r.live(44*time.Second, time.Second)
		r.wantCurrent(first)
		r.wantProblems(problem.Vault)
		r.wantCount("mints", &r.servers.mints, 2, 2)
		r.wantCount("hang-ups", &r.hangUps, 0, 0)
	})
}

func TestAMintOutlastsItsKeeper(t *testing.T) {
	for name, test := range map[string]struct {
		interrupt func(*rig)
		used      bool
	}{
		"a reload":  {(*rig).reload, true},
		"a restart": {(*rig).start, true},
		"a new source": {func(r *rig) {
			r.setFile("SECRET-file", true)
			r.opts.Vault = r.newVault(r.store)
			r.reload()
		}, false},
		"a removed name": {func(r *rig) {
			r.opts.Source, r.opts.Vault = Static("none", secret.Token{}), r.newVault(r.store)
			r.reload()
		}, false},
	} {
		rigged(t, func(r *rig) {
			r.stall(45*time.Second, credsPath)
			r.start()
			r.pass(time.Second)
			if roles := r.store.Roles(); len(roles) != 1 {
				r.t.Errorf("%s: the store lists %v, so a removed name would get no keeper", name, roles)
			}
			test.interrupt(r)
			r.pass(time.Minute)
			r.wantCount(name+": mints", &r.servers.mints, 1, 1)
			r.wantCount(name+": hang-ups", &r.hangUps, 0, 0)
			minted := secret.New(r.leases[credsPath+"/1"].token)
			if r.alive(minted) != test.used || (r.State().Current == minted) != test.used {
				r.t.Errorf("%s: alive = %t, and the state is %+v", name, r.alive(minted), r.State())
			}
		})
	}
}

func TestStoppingWaitsNoLongerThanAMinute(t *testing.T) {
	rigged(t, func(r *rig) {
		r.stall(time.Hour, credsPath)
		r.start()
		start := time.Now()
		r.reopen()
		if took := time.Since(start); took != time.Minute || r.logged("consul acl token list") != 1 {
			r.t.Errorf("it took %s, or gave no remedy", took)
		}
	})
}

func TestAnInterruptedCommandRevokesWhatItAskedFor(t *testing.T) {
	rigged(t, func(r *rig) {
		r.stall(30*time.Second, credsPath)
		ctx, cancel := context.WithTimeout(r.t.Context(), time.Second)
		defer cancel()
		_, release, _ := Borrow(ctx, r.newVault(nil).Creds(credsPath), r.Verify)
		must(r.t, release(r.t.Context()))
		r.wantCount("hang-ups", &r.hangUps, 0, 0)
		r.wantCount("revocations", &r.revocations, 1, 1)
	})
}

func TestASlowLoginOutlastsAReloadAndDelaysNoRenewal(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.leaseTTL, r.loginTTL, r.loginMax = 10*time.Second, 5*time.Minute, 5*time.Minute
		r.start()
		r.stall(45*time.Second, "auth/approle/login")
		r.live(5*time.Minute, time.Second)
		r.wantCount("logins", &r.appRoleLogins, 2, 2)
	})
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.stall(45*time.Second, "auth/approle/login")
		r.store = memoryStore()
		r.reload()
		r.pass(time.Second)
		start := time.Now()
		r.reload()
		if took := time.Since(start); took > 0 {
			r.t.Errorf("the reload took %s", took)
		}
		r.pass(time.Minute)
		r.wantCount("logins across a reload", &r.appRoleLogins, 1, 1)
		r.wantAlive(r.State().Current, true, "after the login")
	})
}

func TestSlowMintsHoldUpNoOtherService(t *testing.T) {
	rigged(t, func(r *rig) {
		r.stall(90*time.Second, credsPath+"-slow")
		pool, services := r.startPool(), map[string]bool{}
		for i := range 2 * poolWorkers {
			services[fmt.Sprint("slow", i)] = true
		}
		pool.Want(services)
		r.pass(time.Second)
		quick := pool.Need("quick")
		r.pass(time.Second)
		r.wantAlive(quick.State().Current, true, "beside slow mints")
	})
}

func TestALongStallCostsFewMintsAndNoLease(t *testing.T) {
	for _, stalled := range []string{credsPath, "sys/leases/revoke"} {
		rigged(t, func(r *rig) {
			const services = 200
			r.inMemory, r.leaseTTL, r.leaseMax = true, 3*time.Minute, year
			pool := r.startPool()
			pool.Want(manyServices(services))
			r.pass(20 * time.Second)
			r.stall(time.Hour, stalled)
			for _, k := range pool.Keepers() {
				r.rotateSoon(k)
			}
			for range 4 {
				r.pass(time.Minute)
				releasePool(pool)
				r.wantPoolAlive(pool, "while "+stalled+" stalls")
			}
			if stalled == credsPath {
				r.wantCount("mints that were given up", &r.hangUps, 1, 20)
			}
		})
	}
}

func TestAMintThatVaultGaveUpOnIsReportedAndFailsNoLaterRotation(t *testing.T) {
	rigged(t, func(r *rig) {
		r.leaseMax = year
		r.start()
		r.stall(90*time.Second, credsPath)
		r.with(func() { r.denied = credsPath })
		r.rotateSoon(r.Keeper)
		r.pass(time.Minute)
		r.stall(0)
		r.with(func() { r.denied = "" })

		r.rotate(false)

		r.wantProblems(problem.MintLost)
		r.pass(lostShownFor)
		r.wantProblems()
	})
}
