package tokens

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

func (s *servers) Lifetime(ctx context.Context, token secret.Token) (life secret.Lifetime, err error) {
	s.with(func() { life = s.life })
	return life, s.Verify(ctx, token)
}

func (s *servers) Accepts(_ context.Context, token secret.Token) (err error) {
	s.with(func() {
		if time.Now().Before(s.agentRefusesUntil) && (!s.agentRefusesOne || s.agentRefused.IsZero() || s.agentRefused == token) {
			s.agentRefused = cmp.Or(s.agentRefused, token)
			err = secret.ErrDead
		}
	})
	return err
}

func (s *servers) Accessor(ctx context.Context, token secret.Token) (string, error) {
	err := s.Verify(ctx, token)
	if errors.Is(err, secret.ErrDead) {
		return "", nil
	}
	return "accessor-of-" + string(token.Fingerprint()), err
}

func TestANewTokenWaitsForTheAgent(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		old := r.State().Current
		r.with(func() { r.agentRefusesUntil = time.Now().Add(30 * time.Second) })
		go func() { _, _ = r.Rotate(r.t.Context(), false) }()
		r.pass(29 * time.Second)
		r.wantCurrent(old)
		r.wantProblems(problem.TokenUnverified)
		r.pass(5 * time.Second)
		r.wantProblems()
		r.wantCount("mints", &r.servers.mints, 2, 2)
		if r.State().Current == old {
			r.t.Fatal("the new token is not used")
		}
	})
}

func TestATokenThatTheAgentRefusesIsExchangedOnceIfTheCurrentOneIsDead(t *testing.T) {
	// An agent that refuses every token is waiting for replication, and more mints would not help.
	for onlyOne, within := range map[bool]time.Duration{true: 3 * time.Second, false: 35 * time.Second} {
		rigged(t, func(r *rig) {
			r.start()
			r.pass(time.Minute)
			old := r.State().Current
			r.with(func() { r.agentRefusesUntil, r.agentRefusesOne = time.Now().Add(30*time.Second), onlyOne })
			r.kill(old)
			r.Suspect()
			r.pass(within)
			if state := r.State(); state.Dead || state.Current == old {
				r.t.Errorf("there is no valid token after %s", within)
			}
			r.pass(time.Minute)
			r.wantCount("mints", &r.servers.mints, 3, 3)
			var givenUp secret.Token
			r.with(func() { givenUp = r.agentRefused })
			r.wantAlive(givenUp, false, "after it was given up")
		})
	}
}

func TestAnExpiringTokenIsReportedInTime(t *testing.T) {
	for life, left := range map[time.Duration]time.Duration{time.Minute: 30 * time.Second, 10 * time.Hour: 2 * time.Hour, 16 * 24 * time.Hour: 72 * time.Hour} {
		rigged(t, func(r *rig) {
			r.life = secret.Lifetime{Created: time.Now(), Expires: time.Now().Add(life)}
			r.setFile("SECRET-a", true)
			r.start()
			r.pass(life - left - time.Second)
			r.wantProblems()
			r.pass(2 * time.Second)
			r.wantProblems(problem.TokenExpiring)
			r.with(func() { r.known["SECRET-a"] = false })
			r.pass(left)
			r.wantProblems(problem.TokenDead)
		})
	}
}

func TestRevivedTokensAreFoundWithinAMinuteAtLittleCost(t *testing.T) {
	rigged(t, func(r *rig) {
		r.leaseTTL, r.leaseMax = year, year
		r.start()
		go r.store.WatchEnded(r.t.Context(), r.servers)
		var revoked []secret.Token
		for range 3 {
			revoked = append(revoked, r.rotate(true))
			r.releaseAll()
		}
		exist := func(exist bool, tokens ...secret.Token) {
			for _, token := range tokens {
				r.with(func() { r.known[token.Reveal()] = exist })
			}
		}
		wantRevived := func(want int) {
			r.t.Helper()
			r.pass(55 * time.Second)
			if got := r.store.Revived(); len(got) != want || want > 0 && !strings.Contains(got[0].Message, "accessor-of-") {
				r.t.Fatalf("revived = %v, want %d", got, want)
			}
		}

		check := untouched(r.t, r.path("state/leases.json"))
		r.with(func() { r.verifications = 0 })
		r.pass(time.Hour)
		r.wantCount("requests in an hour", &r.verifications, 60, 90)
		check()

		exist(true, revoked[0], revoked[2])
		wantRevived(2)
		exist(false, revoked[2])
		wantRevived(1)
		exist(false, revoked[0])
		wantRevived(0)

		// An older snapshot lacks the current token and the last revoked one.
		exist(true, revoked[1])
		r.kill(r.State().Current)
		r.Suspect()
		wantRevived(1)
	})
}

func TestAfterARestartTheBoundGivesUpOnlyDeadTokens(t *testing.T) {
	rigged(t, func(r *rig) {
		r.opts.Overlap = time.Hour
		r.start()
		inUse, released := r.rotate(false), r.rotate(false)
		r.rotate(false)
		r.SetInUse(released.Fingerprint(), false)
		r.pass(time.Second)
		r.start()
		r.rotate(false)
		r.wantAlive(released, true, "an entry may have come to it meanwhile")

		r.kill(r.State().Current)
		r.Suspect()
		r.pass(5 * time.Second)
		r.wantAlive(inUse, true, "while a dead one could go")
		r.wantProblems()
		if n := len(r.State().Retiring); n != maxRetiring+1 {
			t.Errorf("%d tokens are retiring, want the dead one gone", n)
		}
	})
}

func TestForceRevokesATokenThatIsInUse(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		forced, other := r.rotate(false), r.rotate(false)
		r.Force(forced.Fingerprint())
		r.pass(time.Second)
		r.wantAlive(forced, false, "forced")
		r.wantAlive(other, true, "not forced")
		r.wantProblems(problem.TokenCutOff)
	})
}
