package consul

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"time"

	"github.com/hashicorp/consul/api"

	"regkeep/tokens/secret"
)

// loginTimeout is long because the servers make the token even if the caller has gone, and
// nobody can log out a token whose answer was abandoned.
const loginTimeout = 5 * time.Minute

// Login implements tokens.LoginClient. The token's description names regkeep, the
// token and this machine, so that one whose answer was lost can be found.
//
// To Consul Enterprise, a login's namespace is where the auth method is, not where the services
// are. The configured namespace is tried only if the default one has no such method.
func (c *Client) Login(ctx context.Context, method string, bearer secret.Token, name string) (secret.Login, error) {
	login, err := c.login(context.WithValue(ctx, noNamespaceKey{}, true), method, bearer, name)
	if errors.Is(err, secret.ErrNoMethod) && c.namespace != "" {
		return c.login(ctx, method, bearer, name)
	}
	return login, err
}

func (c *Client) login(ctx context.Context, method string, bearer secret.Token, name string) (login secret.Login, err error) {
	host, _ := os.Hostname()
	params := &api.ACLLoginParams{AuthMethod: method, BearerToken: bearer.Reveal(), Meta: map[string]string{"requested_by": "regkeep", "token": name, "host": host}}
	ctx, cancel := under(ctx, secret.Token{}, loginTimeout)
	defer cancel()
	made, _, err := c.api.ACL().Login(params, (&api.WriteOptions{}).WithContext(ctx))
	if err == nil {
		login = secret.Login{Token: secret.New(made.SecretID), Accessor: made.AccessorID, Lifetime: lifetimeOf(made)}
		if made.SecretID == "" || made.AccessorID == "" {
			err = errNotConsul
		}
	}
	return login, explainLogin(explain(fmt.Sprintf("log in at the auth method %q", method), bearer, err))
}

// explainLogin tells a fault of the auth method from one of the bearer token. Consul begins both
// with the same words. The cause comes first, since Consul's text is long and may be cut short.
func explainLogin(err error) error {
	answer, answered := errors.AsType[*answerError](err)
	var cause string
	switch {
	case !answered || secret.IsExplained(err):
		return err
	case answer.says("fetching keys", "error creating provider"):
		cause = "the Consul servers cannot fetch the issuer's keys, so the JWT was not judged; " +
			"check that they reach the auth method's JWKSURL or OIDCDiscoveryURL, and trust its certificate"
	case answer.says("tokenreviews"):
		cause = "the Consul servers cannot have Kubernetes review the JWT; " +
			"check that they reach the auth method's Host, and its CACert and ServiceAccountJWT"
	default:
		return loginError{answer}
	}
	return secret.Explained(fmt.Errorf("%s: %s; Consul answered %d: %s", answer.op, cause, answer.status, answer.text))
}

// loginError is an answer to a login. There, "ACL not found" is about the auth method.
type loginError struct{ *answerError }

// Unwrap goes by the text, since a bad bearer token gets a 500, as an outage does.
func (e loginError) Unwrap() error {
	switch kind := e.answerError.Unwrap(); {
	case errors.Is(kind, secret.ErrDead):
		return secret.ErrNoMethod
	case errors.Is(kind, ErrDenied):
		return secret.ErrNoBinding
	case e.status == http.StatusInternalServerError && e.says(
		"error validating claims", "error verifying token", "error parsing token", "error validating signature", "token signature",
		"failed to parse and validate JWT", "lookup failed",
	):
		return secret.ErrBadBearer
	}
	return nil
}

// Logout implements tokens.LoginClient. It needs no right.
func (c *Client) Logout(ctx context.Context, token secret.Token) error {
	if token.IsZero() {
		return nil // the agent would log out its own default token
	}
	_, _, err := c.request(ctx, token, "log out", http.MethodPost, "/v1/acl/logout", nil)
	if errors.Is(err, secret.ErrDead) {
		return nil
	}
	return err
}
