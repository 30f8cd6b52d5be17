package tokens

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

func TestParentIsRenewed(t *testing.T) {
	rigged(t, func(r *rig) {
		r.logins[givenToken] = newGrant(givenToken, 5*time.Second, year)
		r.start()
		r.live(time.Minute, 100*time.Millisecond)
		r.wantCount("mints", &r.servers.mints, 1, 1)
		if strings.Contains(read(r.t, r.path("state/leases.json")), givenToken) {
			r.t.Fatal("a Vault token that was given is stored")
		}
	})
}

func TestNoMintWhenTheParentEndsFirst(t *testing.T) {
	rigged(t, func(r *rig) {
		r.logins[givenToken] = newGrant(givenToken, 50*time.Minute, 50*time.Minute)
		r.start()
		r.pass(48 * time.Minute)
		r.wantCount("mints", &r.servers.mints, 1, 1)
		r.wantProblems(problem.Vault)
		if left := time.Until(r.State().Expires); left > 2*time.Minute {
			r.t.Fatalf("expires in %s, after its parent", left)
		}
	})
}

func TestAppRoleLogsInAgainAndRotates(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.loginTTL, r.loginMax = 10*time.Second, 20*time.Second
		r.start()
		r.live(time.Minute, 100*time.Millisecond)
		r.wantCount("logins", &r.appRoleLogins, 4, 6)
		logins := r.count(&r.appRoleLogins)
		r.wantCount("mints", &r.servers.mints, logins, logins)
		r.wantCount("most alive", &r.mostAlive, 2, 2)
	})
}

func TestDeadLoginIsReplacedButAWeakOneIsNot(t *testing.T) {
	for _, oldVault := range []bool{false, true} {
		rigged(t, func(r *rig) {
			r.useAppRole()
			r.oldVault = oldVault
			r.start()
			r.pass(time.Second)
			r.with(func() { r.logins["SECRET-vault-1"].revoked = true })
			r.Suspect()
			r.pass(time.Second)
			r.wantAlive(r.State().Current, true, "a second after the login was revoked")

			r.with(func() { r.denied = credsPath })
			if _, err := r.Rotate(r.t.Context(), false); err == nil || !strings.Contains(err.Error(), `read on "consul/creds/web"`) {
				r.t.Fatalf("Rotate = %v, want the missing rule", err)
			}
			r.wantCount("logins", &r.appRoleLogins, 2, 2)
		})
	}
}

func TestFollowsTheVaultTokenFile(t *testing.T) {
	rigged(t, func(r *rig) {
		r.login = VaultLogin{Token: secret.New(givenToken), TokenFile: r.path("vault-token")}
		set := func(content string) {
			write(r.t, r.login.TokenFile, content)
			r.loginFileChanged.Notify()
			r.pass(time.Second)
		}
		r.logins["SECRET-a"], r.logins["SECRET-b"] = newGrant("", year, year), newGrant("", year, year)
		r.start()
		r.wantProblems(problem.Vault)
		r.wantCount("requests while the file is missing", &r.servers.requests, 0, 0)
		set("SECRET-a")
		r.wantProblems()
		first := r.State().Current
		for _, bad := range []string{"", "SECRET-invalid"} {
			set(bad)
			r.wantProblems(problem.Vault)
			r.wantCurrent(first)
		}
		set("SECRET-b")
		r.wantProblems()
		r.with(func() { r.logins["SECRET-a"].revoked = true })
		r.wantAlive(r.State().Current, true, "after the old login died")
	})
}

func TestTokenWithoutTheDefaultPolicyWorks(t *testing.T) {
	rigged(t, func(r *rig) {
		r.denied = "auth/token/"
		r.start()
		r.live(3*time.Hour, time.Minute)
		r.wantProblems()
	})
}

func TestFailedLoginIsExplainedWithoutSecrets(t *testing.T) {
	for status, want := range map[int]string{400: "valid secret ID", 307: "redirects are not followed", 503: "unsealed"} {
		rigged(t, func(r *rig) {
			r.useAppRole()
			r.vaultStatus = status
			r.start()
			r.wantProblems(problem.Vault)
			if message := r.State().Problems[0].Message; !strings.Contains(message, want) || strings.Contains(message, "\n") {
				r.t.Errorf("%d: %q lacks %q or is not one line", status, message, want)
			}
		})
	}
}

func TestBorrow(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.lag, r.leaseTTL, r.loginTTL = time.Second, 6*time.Second, 6*time.Second
		ctx, source := r.t.Context(), r.newVault(nil).Creds(credsPath)
		a, releaseA, err := Borrow(ctx, source, r.Verify)
		must(r.t, err)
		must(r.t, r.Verify(ctx, a))
		b, releaseB, err := Borrow(ctx, source, r.Verify)
		must(r.t, err)
		r.pass(time.Minute)
		must(r.t, releaseA(ctx))
		must(r.t, releaseA(ctx))
		r.wantAlive(a, false, "released")
		r.wantAlive(b, true, "still borrowed")
		must(r.t, releaseB(ctx))
		if r.logins["SECRET-vault-1"].alive() {
			r.t.Fatal("the login outlived the last loan")
		}

		r.lag = year
		if _, _, err := Borrow(ctx, source, r.Verify); !errors.Is(err, secret.ErrDead) {
			r.t.Fatalf("unknown token: %v", err)
		}
		r.wantCount("revocations", &r.revocations, 3, 3)
	})
}

func TestRehearseReportsAFailedRenewal(t *testing.T) {
	rigged(t, func(r *rig) {
		r.denied = "sys/leases/renew"
		token, release, err := Rehearse(r.t.Context(), r.newVault(nil).Creds(credsPath), r.Verify)
		must(r.t, err)
		if err := release(r.t.Context()); err == nil || !strings.Contains(err.Error(), `update on "sys/leases/renew"`) {
			r.t.Errorf("release = %v, want the missing rule", err)
		}
		r.wantAlive(token, false, "released")
	})
}

func TestADamagedLoginIsReplaced(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.start()
		old := r.State().Current
		r.stop()
		must(r.t, r.store.saveLogin(json.RawMessage(`"damaged"`), lease.Parent{}))
		r.start()
		r.pass(time.Second)
		r.wantCount("logins", &r.appRoleLogins, 2, 2)
		if s := r.State(); len(s.Retiring) != 1 || s.Retiring[0].Token != old {
			r.t.Fatalf("retiring = %+v", s.Retiring)
		}
	})
}

func TestRevokesInTheFormThatThePolicyAllows(t *testing.T) {
	for byParameter, refusals := range map[bool]int{false: 0, true: 1} {
		rigged(t, func(r *rig) {
			r.revokesByParameter = byParameter
			r.start()
			for range 3 {
				old := r.rotate(true)
				r.releaseAll()
				r.wantAlive(old, false, "released")
			}
			r.wantCount("forbidden requests", &r.forbidden, refusals, refusals)
		})
	}
}

func TestTheLogCallsAFingerprintAFingerprint(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		if r.logged("vault_token_fingerprint="+string(secret.New(givenToken).Fingerprint())) != 1 {
			r.t.Error("the login's fingerprint is not logged as one")
		}
	})
}
