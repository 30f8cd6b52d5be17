package tokens

import (
	"os"
	"strings"
	"testing"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// loseLoginFile removes a file, first for a moment and then for longer, while the login lives.
func (r *rig) loseLoginFile(name string, want ...problem.Code) {
	r.t.Helper()
	path := r.path(name)
	move := func(from, to string, then time.Duration) {
		must(r.t, os.Rename(from, to))
		for range 2 { // each of the login's watchers takes one
			r.loginFileChanged.Notify()
			r.pass(then / 2)
		}
	}
	r.start()
	move(path, path+".away", 2*time.Second)
	move(path+".away", path, 10*time.Second)
	if r.logged("problem") > 0 {
		r.t.Fatalf("%s was reported while its writer replaced it", name)
	}
	move(path, path+".away", 8*time.Second)
	r.wantProblems(want...)
	if len(want) > 0 && !strings.Contains(r.State().Problems[0].Message, path) {
		r.t.Errorf("%v does not name %s", r.State().Problems, name)
	}
	r.start()
	r.loginFileChanged.Notify() // as a real watcher does at its start
	r.pass(8 * time.Second)
	r.wantProblems(want...)
	move(path+".away", path, time.Millisecond)
	r.wantProblems()
}

func TestALostAppRoleFileIsReportedBeforeTheNextLogin(t *testing.T) {
	for _, name := range []string{"role", "id"} {
		rigged(t, func(r *rig) {
			r.useAppRole()
			r.loseLoginFile(name, problem.Vault)
			r.wantCount("logins", &r.appRoleLogins, 1, 1)
		})
	}
}

func TestAnUnwrappedSecretIDNeedsOnlyTheRoleIDFile(t *testing.T) {
	for name, want := range map[string][]problem.Code{"role": {problem.Vault}, "id": nil} {
		rigged(t, func(r *rig) {
			r.useAppRole()
			r.login.SecretIDWrapped = true
			r.reopen()
			wrapping := string(secret.New("SECRET-id").Fingerprint())
			write(r.t, r.path("state/unwrapped-secret-id.json"),
				`{"wrapping": "`+wrapping+`", "secret_id": "SECRET-id", "limited": true}`)
			r.loseLoginFile(name, want...)
		})
	}
}

func TestALostJWTIsReportedBeforeTheNextLogin(t *testing.T) {
	rigged(t, func(r *rig) {
		// The fake Vault takes any login at the mount of AppRole.
		r.login = VaultLogin{Auth: AuthJWT, Mount: "approle", JWTFile: r.path("jwt")}
		write(r.t, r.login.JWTFile, "SECRET-jwt")
		r.loseLoginFile("jwt", problem.Vault)
	})
	rigged(t, func(r *rig) {
		r.useConsulLogin()
		r.loseLoginFile("jwt", problem.ConsulLogin)
	})
}
