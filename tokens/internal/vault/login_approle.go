package vault

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"

	"regkeep/tokens/secret"
)

// AppRole is the Method that logs in with a role ID and a secret ID.
type AppRole struct{ RoleIDFile, SecretIDFile string }

type appRoleBody struct {
	RoleID   bodySecret `json:"role_id"`
	SecretID bodySecret `json:"secret_id"`
}

func (b appRoleBody) secrets() []secret.Token {
	return []secret.Token{b.RoleID.Token, b.SecretID.Token}
}

func (a AppRole) traits() traits {
	return traits{files: []string{a.RoleIDFile, a.SecretIDFile}, makesTokens: true}
}

// resume keeps the stored login if the role ID file cannot be read.
func (a AppRole) resume(stored login) (secret.Token, bool) {
	role, err := secret.ReadFile(a.RoleIDFile)
	return stored.Token.Token, !stored.Token.IsZero() && (err != nil || role.Fingerprint() == stored.Role)
}

// logIn does not send what Vault has refused before: see refusals.
func (a AppRole) logIn(ctx context.Context, s *Session) (*login, error) {
	roleID, secretID, err := a.read()
	if err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	doing := "log in at " + s.loginPath()
	attempt := secret.New(s.identity() + " " + roleID.Reveal() + " " + secretID.Reveal()).Fingerprint()
	if until, _ := s.refusals.find(attempt); time.Now().Before(until) {
		return nil, fmt.Errorf("cannot %s: Vault has refused this role ID and secret ID; %s", doing, a.afterRefusal(&s.refusals, attempt))
	}

	start := time.Now()
	answer, err := s.sendLogin(ctx, appRoleBody{bodySecret{roleID}, bodySecret{secretID}})
	switch {
	case answered(err, http.StatusForbidden):
		// Vault does not count this one, and has not looked at the secret ID.
		return nil, explain(err, doing, "the role is probably locked out after failed logins, which may be another node's: "+
			"see vault read sys/locked-users, and unlock it or wait; if it is not listed, check -vault-approle-mount and -vault-namespace")
	case refusedCredential(err):
		s.refusals.prune()
		s.refusals.add(attempt)
		return nil, explain(err, doing, a.afterRefusal(&s.refusals, attempt))
	case err != nil:
		return nil, explain(err, doing, "check -vault-approle-mount, -vault-namespace and the addresses that the role is bound to")
	}
	l, err := s.loginFrom(ctx, answer, start, "AppRole")
	if err != nil {
		return nil, err
	}
	s.refusals.remove(attempt)
	l.Role = roleID.Fingerprint()
	return l, nil
}

func (a AppRole) read() (roleID, secretID secret.Token, err error) {
	roleID, err = secret.ReadFile(a.RoleIDFile)
	if err != nil {
		return roleID, secretID, fmt.Errorf("cannot read the role ID file: %w; put the AppRole's role ID there, readable by this user", err)
	}
	secretID, err = secret.ReadFile(a.SecretIDFile)
	if err != nil {
		return roleID, secretID, fmt.Errorf("cannot read the secret ID file: %w; put a secret ID there, readable by this user", err)
	}
	// Each new wrapping token would count as one more failed login.
	if strings.HasPrefix(secretID.Reveal(), "hvs.") {
		return roleID, secretID, fmt.Errorf("%s holds a Vault token, such as a wrapped secret ID, so it is not sent; put a valid secret ID there, which vault unwrap gives", a.SecretIDFile)
	}
	return roleID, secretID, nil
}

// afterRefusal returns the next step for a login that Vault has refused.
func (a AppRole) afterRefusal(refused *refusals, attempt secret.Fingerprint) string {
	until, path := refused.find(attempt)
	next := fmt.Sprintf("check the role ID, and put a valid secret ID in %s, which is tried at once; failed logins lock the role for every node, so this one ", a.SecretIDFile)
	if path == "" {
		return next + "should not be repeated, and the refusal could not be recorded in -state-dir"
	}
	return next + fmt.Sprintf("is not sent again before %s, unless you delete %s", until.UTC().Format(time.RFC3339), path)
}
