package tokens

import (
	"strings"
	"testing"
	"time"

	"regkeep/tokens/problem"
)

func (r *rig) wantProblemSaying(phrase string) {
	r.t.Helper()
	r.wantProblems(problem.Vault)
	if message := r.State().Problems[0].Message; !strings.Contains(message, phrase) {
		r.t.Fatalf("%q lacks %q", message, phrase)
	}
}

func TestALoginThatAStandbyLearnedLateIsReplacedWhenItDies(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.oldVault, r.loginLag = true, 2*time.Second
		r.start()
		r.pass(time.Minute)
		r.wantCount("logins", &r.appRoleLogins, 1, 1)
		r.with(func() { r.logins["SECRET-vault-1"].revoked = true })
		r.Suspect()
		r.pass(10 * time.Second)
		r.wantAlive(r.State().Current, true, "after the login was revoked")
		r.wantProblems()
	})
}

func TestALaggingStandbyIsNamedAndWaitedFor(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.oldVault, r.loginLag = true, 2*time.Second
		r.start()
		r.pass(time.Second)
		r.wantProblemSaying("standby lags")

		command := r.newVault(nil)
		command.OneShot(r.path("elsewhere"))
		_, release, err := Borrow(r.t.Context(), command.Creds(credsPath), r.Verify)
		must(r.t, err)
		must(r.t, release(r.t.Context()))
	})
}

func TestALoginWithoutTheDefaultPolicyIsReplacedOnlyWhenItDies(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.oldVault, r.denied = true, "auth/token/"
		r.start()
		r.pass(time.Minute)
		r.with(func() { r.logins["SECRET-vault-1"].revoked = true })
		r.Suspect()
		r.pass(time.Second)
		r.wantAlive(r.State().Current, true, "after the login was revoked")
		r.wantCount("logins", &r.appRoleLogins, 2, 2)
	})
}

func TestADeadTokenFileIsNoLogin(t *testing.T) {
	rigged(t, func(r *rig) {
		r.oldVault, r.login = true, VaultLogin{TokenFile: r.path("vault-token")}
		write(r.t, r.login.TokenFile, "SECRET-dead")
		r.start()
		r.pass(time.Minute)
		r.wantProblemSaying("has expired or was revoked")
		if r.logged("logged in") > 0 {
			r.t.Error("a login was logged")
		}
	})
}
