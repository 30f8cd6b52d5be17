package tokens

import (
	"os"
	"testing"
	"time"

	"regkeep/tokens/problem"
)

func TestShortLeasesRotateWithAtMostTwoAlive(t *testing.T) {
	rigged(t, func(r *rig) {
		r.inMemory = true
		r.leaseTTL, r.leaseMax = 6*time.Second, 6*time.Second
		r.start()
		r.live(time.Minute, 50*time.Millisecond)
		r.wantCount("mints", &r.servers.mints, 14, 20)
		r.wantCount("most alive", &r.mostAlive, 2, 2)
		r.wantCount("revocations", &r.revocations, r.count(&r.servers.mints)-2, 20)
		r.wantProblems()
	})
}

func TestRenewsWhileThatExtendsTheLease(t *testing.T) {
	rigged(t, func(r *rig) {
		r.leaseMax = 10 * time.Hour
		r.start()
		r.live(9*time.Hour, time.Minute)
		r.wantCount("mints", &r.servers.mints, 1, 1)
		r.wantCount("verifications", &r.verifications, 1, 1)
		r.live(2*time.Hour, time.Minute)
		r.wantCount("mints", &r.servers.mints, 2, 2)
	})
}

func TestRotatesAtTwoThirdsAndIsQuietUntilThen(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		start, first := time.Now(), r.State().Current
		check := untouched(r.t, r.path("state/leases.json"))
		r.pass(23 * time.Minute)
		check()
		r.pass(8 * time.Minute)
		at := r.State().Rotates
		if d := at.Sub(start); d < 35*time.Minute || d > 42*time.Minute {
			r.t.Fatalf("rotates after %s", d)
		}
		r.pass(time.Until(at) - time.Second)
		r.wantCurrent(first)
		r.pass(2 * time.Second)
		if s := r.State(); s.Current == first || s.Rotations != 1 {
			r.t.Fatalf("no rotation at the forecast time: %+v", s)
		}
	})
}

func TestRotateEveryCutsTheOverlap(t *testing.T) {
	rigged(t, func(r *rig) {
		r.inMemory = true
		r.opts.RotateEvery = 10 * time.Second
		r.start()
		r.live(101*time.Second, 100*time.Millisecond)
		r.wantCount("mints", &r.servers.mints, 11, 12)
		r.wantCount("most alive", &r.mostAlive, 2, 2)
	})
}

func TestScheduledRotationWaitsForTheLastButNotForEver(t *testing.T) {
	rigged(t, func(r *rig) {
		r.opts.RotateEvery = 10 * time.Second
		r.start()
		r.pass(21 * time.Second)
		r.wantCount("mints while the first is in use", &r.servers.mints, 2, 2)
		r.pass(5 * time.Second)
		r.wantCount("mints", &r.servers.mints, 3, 3)
	})
}

func TestRevokesOnlyAfterReleaseAndOverlap(t *testing.T) {
	rigged(t, func(r *rig) {
		r.leaseMax = year
		r.start()
		old := r.rotate(false)
		r.pass(3 * time.Hour)
		r.wantAlive(old, true, "in use for three times its TTL")
		r.SetInUse(old.Fingerprint(), false)
		r.pass(50 * time.Second)
		r.SetInUse(old.Fingerprint(), true)
		r.pass(5 * time.Minute)
		r.wantAlive(old, true, "back in use")
		for range 59 {
			r.SetInUse(old.Fingerprint(), false)
			r.pass(time.Second)
		}
		r.wantAlive(old, true, "in the overlap")
		if s := r.State(); !s.Retiring[0].Released || !s.Retiring[0].Leased {
			r.t.Fatalf("retiring = %+v", s.Retiring)
		}
		r.pass(time.Second)
		r.wantAlive(old, false, "after the overlap")
	})
}

func TestRevokeNowStillWaitsForRelease(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		old := r.rotate(true)
		r.pass(time.Minute)
		r.wantAlive(old, true, "in use")
		r.releaseAll()
		r.wantAlive(old, false, "released")
	})
}

func TestOnlyLeasesInUseRetireBeyondTheBound(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		oldest, released := r.rotate(false), r.rotate(false)
		r.SetInUse(released.Fingerprint(), false)
		r.rotate(false)
		r.rotate(false)
		r.wantAlive(released, false, "the released one goes first")
		r.rotate(false)
		r.wantAlive(oldest, true, "the one in use stays")
	})
}

func TestRotateEveryWaitsWhileTooManyLeasesAreInUse(t *testing.T) {
	rigged(t, func(r *rig) {
		r.inMemory = true
		r.opts.RotateEvery = 10 * time.Second
		r.start()
		first := r.State().Current
		r.pass(20 * time.Minute)
		r.wantAlive(first, true, "in use")
		r.wantCount("mints", &r.servers.mints, mostInUse, mostInUse+1)
	})
}

func TestRevocationIsRetried(t *testing.T) {
	rigged(t, func(r *rig) {
		r.denied = "sys/leases/revoke"
		r.start()
		old := r.rotate(true)
		r.releaseAll()
		r.pass(5 * time.Minute)
		r.wantProblems(problem.Vault)
		r.with(func() { r.denied = "" })
		r.pass(time.Minute)
		r.wantAlive(old, false, "allowed again")
		r.wantProblems()
		if r.logged("problem vault") != 1 || r.logged("token problem") != 0 {
			r.t.Fatal("want the failure shown once in State, and not logged")
		}
	})
}

func TestRestartResumesEvenWithoutVault(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.start()
		old := r.rotate(false)
		current := r.State().Current
		r.releaseAll()
		r.with(func() { r.vaultStatus = 503 })
		check := untouched(r.t, r.path("state/leases.json"))
		r.start()
		r.wantCurrent(current)
		r.with(func() { r.vaultStatus = 0 })
		r.pass(10 * time.Minute)
		check()
		r.wantAlive(old, true, "in use again after a restart")
		r.wantCount("mints", &r.servers.mints, 2, 2)
		r.wantCount("logins", &r.appRoleLogins, 1, 1)
		r.releaseAll()
		r.pass(time.Minute)
		r.wantAlive(old, false, "released after the restart")
	})
}

func TestPendingLeaseSurvivesACrash(t *testing.T) {
	for name, sameSource := range map[string]bool{"resumed": true, "revoked": false} {
		t.Run(name, func(t *testing.T) {
			rigged(t, func(r *rig) {
				r.consulDown = true
				r.start()
				atCrash := read(r.t, r.path("state/leases.json"))
				r.pass(30 * time.Second)
				r.wantProblems(problem.TokenUnverified)
				if r.State().Ready {
					r.t.Fatal("an unverified token is current")
				}
				pending := r.store.Tokens()[0]
				r.stop()
				write(r.t, r.path("state/leases.json"), atCrash)
				r.consulDown = false
				if !sameSource {
					r.creds = "consul/creds/other"
				}
				r.start()
				r.wantAlive(pending, sameSource, "after the restart")
				r.wantCount("mints", &r.servers.mints, 1, 1)
				if sameSource {
					r.wantCurrent(pending)
				}
			})
		})
	}
}

func TestStoppingKeepsALeaseThatIsOnItsWay(t *testing.T) {
	rigged(t, func(r *rig) {
		r.mintTakes = 200 * time.Millisecond
		r.start()
		r.start()
		r.pass(time.Second)
		r.wantCount("mints", &r.servers.mints, 1, 1)
	})
}

func TestStopsPromptlyWhileVaultHangs(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		current := r.State().Current
		r.with(func() { r.vaultHangs = true })
		go func() { _, _ = r.Rotate(r.t.Context(), false) }()
		r.pass(time.Second)
		r.wantCurrent(current)
		start := time.Now()
		r.stop()
		if time.Since(start) > time.Second {
			r.t.Fatalf("stopping took %s", time.Since(start))
		}
		r.wantAlive(current, true, "stopped")
	})
}

func TestWaitsForALaggingFollower(t *testing.T) {
	rigged(t, func(r *rig) {
		r.lag = 2 * time.Second
		r.start()
		r.pass(time.Second)
		if r.State().Ready {
			r.t.Fatal("ready before the servers know the token")
		}
		r.pass(3 * time.Second)
		current := r.State().Current
		r.with(func() { r.denials = 1 })
		r.Suspect()
		r.pass(5 * time.Second)
		r.wantCurrent(current)
		r.wantCount("mints", &r.servers.mints, 1, 1)
	})
}

func TestTokensOfAnotherClusterAreRevokedAndNeverUsed(t *testing.T) {
	rigged(t, func(r *rig) {
		r.inMemory = true
		r.lag = year
		r.start()
		r.pass(20 * time.Minute)
		r.wantProblems(problem.TokenInvalid)
		r.wantCount("most alive", &r.mostAlive, 1, 1)
		r.wantCount("mints", &r.servers.mints, 2, 30)
		if r.logged("history activate") > 0 {
			r.t.Fatal("an unknown token became current")
		}
	})
}

func TestEarlyRevocationIsMendedWithoutAStorm(t *testing.T) {
	rigged(t, func(r *rig) {
		r.inMemory = true
		r.start()
		dead := r.State().Current
		r.kill(dead)
		r.Suspect()
		r.pass(time.Second)
		s := r.State()
		if !s.Ready || !r.alive(s.Current) || len(s.Retiring) != 1 || !s.Retiring[0].Dead {
			r.t.Fatalf("a second after the revocation: %+v", s)
		}
		r.releaseAll()
		if len(r.State().Retiring) != 0 {
			r.t.Fatal("a dead token got an overlap")
		}
		for range 3000 {
			r.kill(r.State().Current)
			r.Suspect()
			r.pass(200 * time.Millisecond)
		}
		r.wantCount("mints in ten minutes", &r.servers.mints, 10, 20)
	})
}

func TestNoAnswerIsNotDeath(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		current := r.State().Current
		r.with(func() { r.consulDown = true })
		for range 1000 {
			r.Suspect()
			r.pass(10 * time.Millisecond)
		}
		r.wantCurrent(current)
		r.wantCount("verifications", &r.verifications, 2, 40)
	})
}

func TestVaultOutageKeepsTheToken(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		current := r.State().Current
		r.with(func() { r.vaultStatus, r.sealed, r.servers.requests = 503, true, 0 })
		if _, err := r.Rotate(r.t.Context(), false); err == nil {
			r.t.Fatal("Rotate succeeded")
		}
		r.wantCount("attempts at one mint", &r.servers.requests, 1, 1)
		r.pass(2 * time.Hour)
		r.wantCurrent(current)
		r.wantProblems(problem.Vault)
		r.wantCount("requests", &r.servers.requests, 100, 400)
		r.setVaultStatus(0)
		r.pass(46 * time.Second)
		r.wantProblems()
		if s := r.State(); !r.alive(s.Current) || len(s.Retiring) != 1 || !s.Retiring[0].Dead {
			r.t.Fatalf("after the outage: %+v", s)
		}
	})
}

func TestWorkGoesOnWhileTheStoreCannotBeWritten(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		must(r.t, os.Rename(r.path("state"), r.path("away")))
		r.rotate(false)
		current := r.State().Current
		r.wantProblems(problem.State)
		must(r.t, os.Rename(r.path("away"), r.path("state")))
		r.pass(time.Second)
		r.wantProblems()
		r.start()
		r.wantCurrent(current)
	})
}
