package vault

import (
	"cmp"
	"context"
	"fmt"
	"net/http"

	"regkeep/tokens/internal/bearer"
	"regkeep/tokens/secret"
)

// JWT is the Method for Vault's jwt and kubernetes auth methods, which take the same login.
type JWT struct{ Role, File string }

type jwtBody struct {
	Role string     `json:"role,omitempty"`
	JWT  bodySecret `json:"jwt"`
}

func (b jwtBody) secrets() []secret.Token { return []secret.Token{b.JWT.Token} }

func (j JWT) traits() traits { return traits{files: []string{j.File}, makesTokens: true} }

func (j JWT) resume(stored login) (secret.Token, bool) {
	return stored.Token.Token, !stored.Token.IsZero() && stored.Role == roleOf("jwt", j.Role)
}

func (j JWT) checkFiles() error {
	_, err := bearer.Read(j.File)
	return err
}

func (j JWT) logIn(ctx context.Context, s *Session) (*login, error) {
	jwt, err := bearer.Read(j.File)
	if err != nil {
		return nil, err
	}
	ifRefused := fmt.Sprintf("check that auth/%s is the method of -vault-auth, and has a role %q whose bounds admit the JWT in %s", s.config.Mount, j.Role, j.File)
	return s.logInWith(ctx, credential{
		name: "this JWT", role: roleOf("jwt", j.Role), ifRefused: ifRefused,
		text: secret.New(j.Role + " " + jwt.Reveal()), body: jwtBody{j.Role, bodySecret{jwt.Token}},
		classify: func(err error) (string, bool) {
			// The method kubernetes answers 500 to a JWT that is not in Kubernetes' form.
			return cmp.Or(jwt.Diagnose(err.Error()), ifRefused), turnedDown(err) || answered(err, http.StatusInternalServerError, "decoding")
		},
	})
}
