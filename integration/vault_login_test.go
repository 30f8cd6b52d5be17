package integration

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func (l *lead) appRoleLogin(roleID, secretID string) []string {
	return []string{"-vault-role-id-file", l.WriteFile("role-id", roleID), "-vault-secret-id-file", l.WriteFile("secret-id", secretID)}
}

// startBeside starts doctor or cleanup with the daemon's way to Vault.
func (l *lead) startBeside(command, stateDir, vaultAddr string, login []string) *cluster.Command {
	l.t.Helper()
	return l.StartRegkeep(nil, slices.Concat([]string{command, "-state-dir", stateDir, "-consul-addr", l.Agent.URL,
		"-vault-addr", vaultAddr, "-vault-creds", "consul/creds/web", "-cleanup-token-file", l.cleanupFile}, login)...)
}

func (l *lead) tryLogin(roleID, secretID string) error {
	return l.vault.As("").Do(http.MethodPut, "/v1/auth/approle/login", object{"role_id": roleID, "secret_id": secretID}, nil)
}

func problemText(s cluster.Status, code string) string {
	var messages []string
	for _, problem := range s.Problems {
		if problem.Code == code {
			messages = append(messages, problem.Message)
		}
	}
	return strings.Join(messages, "\n")
}

func TestARefusedSecretIDDoesNotLockOtherNodesOut(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	roleID, good := l.vault.NewAppRole(time.Hour, time.Hour, "web")
	login := l.appRoleLogin(roleID, l.Secret("a wrong secret ID", cluster.UUID()))
	l.daemon.Flags = slices.Concat(l.daemon.Flags, login, []string{"-cleanup-token-file", l.cleanupFile})
	wantLogins := func(want int) error {
		if n := len(l.vaultProxy.Requests("/v1/auth/approle/login")); n != want {
			return fmt.Errorf("regkeep has sent %d logins, want %d", n, want)
		}
		return nil
	}

	for range 5 {
		l.daemon.Start()
		wantMentions(t, problemText(l.daemon.WaitProblem("vault"), "vault"), "valid secret ID")
		l.daemon.Signal(syscall.SIGHUP)
		l.daemon.Run("rotate", "-timeout", "1s")
		l.daemon.Kill()
	}
	l.daemon.Start()
	for _, command := range []string{"doctor", "cleanup"} {
		l.startBeside(command, l.daemon.StateDir, l.vaultProxy.URL, login).Wait()
	}
	cluster.Holds(t, 2*time.Second, "the daemon and the commands beside it have sent one login", func() error { return wantLogins(1) })
	// A node without the daemon has no state directory.
	for _, command := range []string{"doctor", "cleanup", "doctor", "cleanup", "doctor"} {
		result := l.startBeside(command, l.Path("no state"), l.vaultProxy.URL, login).Result()
		if result.Code == 0 || !strings.Contains(result.String(), "valid secret ID") {
			t.Errorf("%s: %s", command, result)
		}
	}
	if err := wantLogins(2); err != nil {
		t.Error(err)
	}
	if err := l.tryLogin(roleID, good); err != nil {
		t.Fatalf("another node cannot log in: %v", err)
	}

	l.WriteFile("secret-id", good)
	l.daemon.WaitHealthy()
}

func TestALockedRoleIsNamed(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	roleID, good := l.vault.NewAppRole(time.Hour, time.Hour, "web")
	for range 5 {
		if l.tryLogin(roleID, cluster.UUID()) == nil {
			t.Fatal("a wrong secret ID logs in")
		}
	}
	l.daemon.Flags = slices.Concat(l.daemon.Flags, l.appRoleLogin(roleID, good), []string{"-cleanup-token-file", l.cleanupFile})

	l.daemon.Start()

	if message := problemText(l.daemon.WaitProblem("vault"), "vault"); !strings.Contains(message, "sys/locked-users") || strings.Contains(message, "secret ID") {
		t.Fatalf("want the lockout named, and the secret ID not blamed: %s", message)
	}
	var mount struct{ Data struct{ Accessor string } }
	l.vault.Get("/v1/sys/auth/approle", &mount)
	l.vault.Put("/v1/sys/locked-users/"+mount.Data.Accessor+"/unlock/"+roleID, nil)
	l.daemon.WaitHealthy()
}
