package tokens

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"regkeep/tokens/problem"
)

func TestARefusedLoginIsRepeatedRarely(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.vaultStatus = http.StatusBadRequest
		for range 19 {
			r.start()
			r.pass(time.Minute)
		}
		r.wantCount("logins in a restart loop", &r.servers.requests, 1, 1)
		r.pass(11 * time.Hour)
		r.wantCount("logins in eleven hours", &r.servers.requests, 2, 2)
		r.wantProblems(problem.Vault)

		r.with(func() { r.vaultStatus = 0 })
		paths, _ := filepath.Glob(r.path("state/refused-login-*"))
		if len(paths) != 1 || !strings.Contains(r.State().Problems[0].Message, "delete "+paths[0]) {
			r.t.Fatalf("files %v, problems %v", paths, r.State().Problems)
		}
		must(r.t, os.Remove(paths[0]))
		r.pass(time.Minute)
		r.wantProblems()
	})
}

func TestAnAnswerThatIsNotVaultsIsNoRefusal(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.notVault = true
		r.start()
		r.pass(time.Minute)
		if message := r.State().Problems[0].Message; !strings.Contains(message, "HTTPS") || strings.Contains(message, "secret ID") {
			r.t.Errorf("the problem is: %s", message)
		}
		r.with(func() { r.notVault = false })
		r.pass(time.Minute)
		r.wantProblems()
	})
}

func TestARefusalThatCannotBeSavedIsKeptInMemory(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.vaultStatus = http.StatusBadRequest
		v := r.newVault(nil)
		for range 10 {
			if _, _, err := Borrow(r.t.Context(), v.Creds(credsPath), r.Verify); err == nil {
				r.t.Fatal("the login worked")
			}
			r.pass(time.Minute)
		}
		r.wantCount("logins", &r.servers.requests, 1, 1)
	})
}

func TestAWrappedSecretIDIsNotSent(t *testing.T) {
	const random = "SECRET0123456789abcdefgh"
	for content, isToken := range map[string]bool{
		"hvs.SECRET-wrapper": true, "hvb." + random: true, "s." + random: true, "s." + random + ".ns123": true, "b." + random: true,
		"s.SECRET-custom": false,
	} {
		rigged(t, func(r *rig) {
			r.useAppRole()
			write(r.t, r.login.SecretIDFile, content)
			r.start()
			r.pass(time.Minute)
			if sent := r.count(&r.servers.requests) > 0; sent == isToken || r.State().Ready == isToken {
				r.t.Errorf("%s: sent = %t, and the problems are %v", content, sent, r.State().Problems)
			}
		})
	}
}

func TestLoginsThatDieAtOnceSlowDown(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.loginTTL = 0
		r.start()
		r.pass(10 * time.Minute)
		r.wantProblems(problem.Vault)
		r.wantCount("logins in ten minutes", &r.appRoleLogins, 5, 25)
	})
}

func TestRetryAfterIsObeyed(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		r.with(func() { r.vaultStatus, r.retryAfter, r.servers.requests = http.StatusTooManyRequests, "120", 0 })
		rotated := make(chan error, 1)
		go func() { _, err := r.Rotate(r.t.Context(), false); rotated <- err }()
		r.pass(time.Second)
		r.with(func() { r.vaultStatus, r.retryAfter = 0, "" })
		r.pass(118 * time.Second)
		r.wantCount("requests before the time", &r.servers.requests, 1, 1)
		must(r.t, <-rotated)
	})
}

func TestALeaseThatIsHeldIsNotTakenForANewOne(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		current := r.State().Current
		r.with(func() { r.repeatMints = true })
		if _, err := r.Rotate(r.t.Context(), true); err == nil || !strings.Contains(err.Error(), "a cache") {
			r.t.Errorf("Rotate = %v", err)
		}
		beside := r.newVault(nil)
		beside.OneShot(r.path("state"))
		if _, _, err := Borrow(r.t.Context(), beside.Creds(credsPath), r.Verify); err == nil {
			r.t.Error("a command was handed the daemon's lease")
		}
		r.releaseAll()
		r.pass(5 * time.Minute)
		r.wantCurrent(current)
		r.wantCount("revocations", &r.revocations, 0, 0)
	})
}

func TestACachedRenewalIsNotBelieved(t *testing.T) {
	rigged(t, func(r *rig) {
		r.leaseMax, r.repeatRenewals = 5*time.Hour, true
		r.start()
		r.live(4*time.Hour, time.Minute)
		r.wantCount("mints", &r.servers.mints, 1, 1)
		r.live(8*time.Hour, time.Minute)
	})
}
