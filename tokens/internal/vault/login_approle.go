package vault

import (
	"context"
	"fmt"
	"net/http"
	"regexp"

	"regkeep/tokens/secret"
)

// AppRole is the Method that logs in with a role ID and a secret ID.
type AppRole struct{ RoleIDFile, SecretIDFile string }

// vaultToken matches a service, batch or recovery token. Vault's begin with hvs., hvb. or hvr. Those of
// OpenBao, and of Vault before 1.10, begin with s., b. or r. and have at least 24 more characters.
var vaultToken = regexp.MustCompile(`^(hv[sbr]\.|[sbr]\.[\w-]{24})`)

type appRoleBody struct {
	RoleID   bodySecret `json:"role_id"`
	SecretID bodySecret `json:"secret_id"`
}

func (b appRoleBody) secrets() []secret.Token {
	return []secret.Token{b.RoleID.Token, b.SecretID.Token}
}

func (a AppRole) traits() traits {
	return traits{files: []string{a.RoleIDFile, a.SecretIDFile}, makesTokens: true, locksOut: true}
}

// resume keeps the stored login if the role ID file cannot be read.
func (a AppRole) resume(stored login) (secret.Token, bool) {
	role, err := secret.ReadFile(a.RoleIDFile)
	return stored.Token.Token, !stored.Token.IsZero() && (err != nil || role.Fingerprint() == stored.Role)
}

func (a AppRole) logIn(ctx context.Context, s *Session) (*login, error) {
	c, err := a.read()
	if err != nil {
		return nil, err
	}
	return s.logInWith(ctx, c)
}

// wouldSpend is false for the secret ID that the daemon is known to have logged in with:
// that one allows more than one use, or is spent already.
func (a AppRole) wouldSpend(s *Session, daemons login) bool {
	c, err := a.read()
	return err == nil && daemons.Credential != s.idOf(c)
}

func (a AppRole) checkFiles() error {
	_, err := a.read()
	return err
}

func (a AppRole) read() (credential, error) {
	secretID, err := secret.ReadFile(a.SecretIDFile)
	if err != nil {
		return credential{}, fmt.Errorf("cannot read the secret ID file: %w; "+
			"put a secret ID there, readable by this user. "+
			"On a node made by setup, `regkeep setup node -from DIR -apply` restores it from the node's folder, "+
			"and `regkeep setup servers -new-secret-id` makes another", err)
	}
	// Each new wrapping token would count as one more failed login.
	if vaultToken.MatchString(secretID.Reveal()) {
		return credential{}, fmt.Errorf("%s holds a Vault token, so it is not sent; put a valid secret ID there, or give -vault-secret-id-wrapped if it is a wrapped one", a.SecretIDFile)
	}
	return a.credential(secretID)
}

func (a AppRole) credential(secretID secret.Token) (credential, error) {
	roleID, err := secret.ReadFile(a.RoleIDFile)
	if err != nil {
		return credential{}, fmt.Errorf("cannot read the role ID file: %w; put the AppRole's role ID there, readable by this user", err)
	}
	ifRefused := fmt.Sprintf("check the role ID, and put a valid secret ID in %s; failed logins lock the role for every node, so do not repeat them", a.SecretIDFile)
	return credential{
		name: "this role ID and secret ID", role: roleID.Fingerprint(), ifRefused: ifRefused,
		text: secret.New(roleID.Reveal() + " " + secretID.Reveal()), body: appRoleBody{bodySecret{roleID}, bodySecret{secretID}},
		classify: func(err error) (string, bool) {
			switch {
			case answered(err, http.StatusForbidden):
				// Vault does not count this one, and has not looked at the secret ID.
				return "the role is probably locked out after failed logins, which may be another node's: see vault read sys/locked-users, and unlock it or wait", false
			case refusedCredential(err):
				return ifRefused, true
			}
			return "check -vault-auth-mount, -vault-namespace and the addresses that the role is bound to", false
		},
	}, nil
}
