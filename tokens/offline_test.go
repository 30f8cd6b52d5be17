package tokens

import (
	"context"
	"errors"
	"testing"
	"time"

	"regkeep/tokens/secret"
)

func (r *rig) setConsulDown(down bool) { r.with(func() { r.consulDown = down }) }

func TestOnlyATokenThatStartsTheAgentIsUsedUnverified(t *testing.T) {
	for _, startsAgent := range []bool{false, true} {
		rigged(t, func(r *rig) {
			r.opts.StartsAgent, r.sink, r.consulDown = startsAgent, r.path("sink"), true
			r.start()
			for range 20 {
				r.pass(10 * time.Minute)
				s := r.State()
				if s.Ready != startsAgent || s.FitToStart.IsZero() == startsAgent || startsAgent && (!r.alive(s.Current) || read(t, r.sink) != s.Current.Reveal()) {
					t.Fatalf("with StartsAgent %t the state is %+v", startsAgent, s)
				}
			}
		})
	}
}

func TestAHealthyTokenIsNotReplacedByAnUnverifiedOne(t *testing.T) {
	rigged(t, func(r *rig) {
		r.opts.StartsAgent, r.opts.RotateEvery = true, time.Minute
		r.start()
		verified := r.State().Current
		r.setConsulDown(true)
		r.pass(30 * time.Minute)
		r.wantCurrent(verified)

		r.opts.RotateEvery = 0
		first := r.setFile("SECRET-first", true)
		r.setConsulDown(false)
		r.start()
		r.setConsulDown(true) // the agent runs, and has no leader
		r.setFile("SECRET-mistake", false)
		r.pass(time.Hour)
		r.wantCurrent(first)
	})
}

func TestARevokedLeaseIsNotFitToStartTheAgent(t *testing.T) {
	rigged(t, func(r *rig) {
		r.opts.StartsAgent = true
		r.start()
		revoked := r.State().Current
		r.setConsulDown(true)
		r.kill(revoked)
		r.pass(time.Second)

		asked := time.Now()
		r.Suspect()
		r.pass(time.Second)

		if s := r.State(); s.FitToStart.Before(asked) || !r.alive(s.Current) {
			t.Errorf("the state is %+v", s)
		}
	})
}

func TestALiveLeaseStartsTheAgentWhileVaultIsDown(t *testing.T) {
	rigged(t, func(r *rig) {
		r.opts.StartsAgent = true
		r.start()
		r.stop()
		r.pass(50 * time.Minute)
		r.consulDown, r.vaultStatus = true, 503
		r.start()
		r.pass(time.Second)
		if r.State().FitToStart.IsZero() {
			t.Error("a lease with ten minutes left is not fit")
		}
		r.pass(10 * time.Minute)
		if !r.State().FitToStart.IsZero() {
			t.Error("a lease that has ended is fit")
		}
	})
}

func TestAProvisionalKeeperRenewsAndHandsNothingOn(t *testing.T) {
	rigged(t, func(r *rig) {
		r.leaseMax = year
		r.withCommand()
		r.start()
		r.opts.Provisional = true
		r.start()
		old := r.rotate(true)
		r.releaseAll()
		r.pass(9 * time.Hour)
		r.wantAlive(old, true, "while the leases may be another node's")
		if read(t, r.path("seen")) != old.Reveal() {
			t.Error("the command ran")
		}

		r.opts.Provisional = false
		r.start()
		r.pass(time.Second)
		if read(t, r.path("seen")) != old.Reveal()+r.State().Current.Reveal() {
			t.Error("the command did not run afterwards")
		}
	})
}

func TestNothingThatWasRevokedMeanwhileIsFitToStart(t *testing.T) {
	for name, revoke := range map[string]func(*rig){
		"the login, and there is no other": func(r *rig) {
			r.logins["SECRET-vault-1"].revoked = true
			write(r.t, r.login.SecretIDFile, "")
		},
		"the current and the pending lease": func(r *rig) {
			for _, g := range r.leases {
				g.revoked = true
			}
		},
	} {
		rigged(t, func(r *rig) {
			r.useAppRole()
			r.opts.StartsAgent, r.opts.RotateEvery = true, time.Minute
			r.start()
			r.pass(time.Second)
			r.setConsulDown(true)
			r.pass(2 * time.Minute)
			r.stop()
			r.with(func() { revoke(r) })
			asked := time.Now()
			r.start()
			for range 100 {
				if s := r.State(); !s.FitToStart.Before(asked) && !r.alive(s.Current) {
					r.t.Fatalf("%s: a dead token is fit", name)
				}
				r.Suspect()
				r.pass(50 * time.Millisecond)
			}
		})
	}
}

// switchedOffAgent gives no answer at all while Consul is down.
type switchedOffAgent struct{ *servers }

func (a switchedOffAgent) Lifetime(ctx context.Context, token secret.Token) (secret.Lifetime, error) {
	err := a.Verify(ctx, token)
	if err != nil && !errors.Is(err, secret.ErrDead) {
		err = secret.ErrNoAnswer
	}
	return secret.Lifetime{}, err
}

func (switchedOffAgent) Accepts(context.Context, secret.Token) error { return nil }

func (switchedOffAgent) Accessor(context.Context, secret.Token) (string, error) { return "", nil }

func TestAnAgentThatKeepsRestartingPilesUpNoLeases(t *testing.T) {
	rigged(t, func(r *rig) {
		r.leaseMax = year
		r.opts.StartsAgent, r.opts.Inspector = true, switchedOffAgent{r.servers}
		r.start()
		withEntries := r.State().Current
		r.setConsulDown(true)

		for range 8 {
			old, asked := r.State().Current, time.Now()
			r.Suspect()
			r.pass(freshFor + time.Second)
			if s := r.State(); s.Current == old || s.FitToStart.Before(asked) {
				t.Fatalf("the state is %+v", s)
			}
		}

		r.wantCount("leases alive at once", &r.mostAlive, 2, maxRetiring+2)
		r.wantAlive(withEntries, true, "the agent's entries may be on it")
	})
}

func TestATokenDeletedWhileVaultIsAwayIsReplacedWhenVaultReturns(t *testing.T) {
	rigged(t, func(r *rig) {
		r.opts.StartsAgent, r.opts.Inspector = true, switchedOffAgent{r.servers}
		r.start()
		old := r.State().Current
		r.with(func() { r.consulDown, r.vaultStatus = true, 503 })
		r.start()
		r.pass(5 * time.Minute)
		r.wantCurrent(old)

		r.with(func() { r.vaultStatus = 0 })
		r.pass(time.Minute)

		if r.State().Current == old {
			t.Error("the agent would start on a token that nobody has vouched for")
		}
	})
}

func TestATokenWithoutEntriesIsFoundDead(t *testing.T) {
	rigged(t, func(r *rig) {
		r.opts.CheckEvery = 30 * time.Second
		r.start()
		r.pass(10 * time.Minute)
		r.wantCount("questions", &r.verifications, 20, 22)
		r.kill(r.State().Current)
		r.pass(32 * time.Second)
		r.wantAlive(r.State().Current, true, "after the next check")
	})
}

func TestAnOutdatedStoreOverwritesNoSinkUntilItsTokenIsConfirmed(t *testing.T) {
	rigged(t, func(r *rig) {
		r.opts.StartsAgent, r.sink, r.opts.Inspector = true, r.path("sink"), switchedOffAgent{r.servers}
		r.start()
		backup := read(t, r.path("state/leases.json"))
		r.rotate(true)
		r.releaseAll()
		living := r.State().Current
		r.stop()
		write(t, r.path("state/leases.json"), backup)
		r.with(func() { r.consulDown, r.vaultStatus = true, 503 })

		r.start()
		r.pass(5 * time.Second)
		if read(t, r.sink) != living.Reveal() {
			t.Fatal("the living token was overwritten")
		}

		r.with(func() { r.consulDown, r.vaultStatus = false, 0 })
		r.pass(time.Minute)
		r.wantAlive(secret.New(read(t, r.sink)), true, "once the servers are back")
		r.wantProblems()
	})
}
