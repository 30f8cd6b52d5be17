// Package bearer reads the JWT with which a machine proves who it is, and says why
// Vault or Consul has refused one.
package bearer

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"regkeep/tokens/secret"
)

// JWT is the content of a file at one moment.
type JWT struct {
	secret.Token
	path string
}

// Read does not check the JWT: only the server's clock and keys count.
func Read(path string) (JWT, error) {
	token, err := secret.ReadFile(path)
	if err != nil {
		return JWT{}, fmt.Errorf("cannot read the JWT file: %w; have a JWT written there, readable by this user", err)
	}
	return JWT{token, path}, nil
}

// Diagnose returns what is wrong with the JWT and the next step, given the server's
// answer. It returns "" if neither the answer nor the JWT shows a fault in it.
func (j JWT) Diagnose(answer string) string {
	says := func(phrases ...string) bool {
		return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(strings.ToLower(answer), phrase) })
	}
	claims, err := j.claims()
	switch {
	case err != nil:
		return j.path + " does not hold a signed JWT; name the file that has this machine's identity"
	case says("fetching keys"):
		return "the server cannot fetch the issuer's keys, so the JWT was not judged; " +
			"check that it reaches the auth method's JWKS or discovery URL, and trusts its certificate"
	case says("audience"):
		return fmt.Sprintf("the JWT in %s has the wrong audience, %.200q; ask its issuer for one that the server is bound to, or bind the server to this one",
			j.path, strings.Join(claims.Audience, ", "))
	case claims.Expiry != nil && (says("token is expired", "token has expired") || claims.Expiry.Time().Before(time.Now())):
		return fmt.Sprintf("the JWT in %s expired at %s; find out why its issuer has not written a new one, and check the clocks",
			j.path, claims.Expiry.Time().UTC().Format(time.RFC3339))
	case says("not valid yet", "not yet valid", "in the future"):
		return "the JWT in " + j.path + " is not valid yet; check the clocks of its issuer and of the server"
	case says("signature", "invalid issuer"):
		return fmt.Sprintf("the server cannot verify the JWT in %s; check that it has the keys of the issuer %.200q, and trusts that name", j.path, claims.Issuer)
	}
	return ""
}

// claims are not verified, and only for messages.
func (j JWT) claims() (claims jwt.Claims, err error) {
	parsed, err := jwt.ParseSigned(j.Reveal(), []jose.SignatureAlgorithm{
		jose.RS256, jose.RS384, jose.RS512, jose.ES256, jose.ES384, jose.ES512, jose.PS256, jose.PS384, jose.PS512, jose.EdDSA,
	})
	if err == nil {
		err = parsed.UnsafeClaimsWithoutVerification(&claims)
	}
	return claims, err
}
