package consul

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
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
	err = call(ctx, secret.Token{}, fmt.Sprintf("log in at the auth method %q", method), loginTimeout, func(ctx context.Context) error {
		made, _, err := c.api.ACL().Login(params, (&api.WriteOptions{}).WithContext(ctx))
		if status, ok := errors.AsType[api.StatusError](err); ok {
			return api.StatusError{Code: status.Code, Body: bearer.Scrub(status.Body)}
		} else if err != nil {
			return err
		}
		login = secret.Login{Token: secret.New(made.SecretID), Accessor: made.AccessorID, Lifetime: lifetimeOf(made)}
		if made.SecretID == "" || made.AccessorID == "" {
			return errNotConsul
		}
		return nil
	})
	if answer, ok := errors.AsType[*answerError](err); ok {
		return login, loginError{answer}
	}
	return login, err
}

// loginError is an answer to a login. There, "ACL not found" is about the auth method.
type loginError struct{ *answerError }

// Unwrap goes by the text, since a bad bearer token gets a 500, as an outage does.
func (e loginError) Unwrap() error {
	says := func(phrase string) bool { return strings.Contains(e.text, phrase) }
	switch kind := e.answerError.Unwrap(); {
	case errors.Is(kind, secret.ErrDead):
		return secret.ErrNoMethod
	case errors.Is(kind, ErrDenied):
		return secret.ErrNoBinding
	case e.status == http.StatusInternalServerError && slices.ContainsFunc([]string{
		"error validating claims", "error verifying token", "error parsing token", "error validating signature", "token signature",
		"failed to parse and validate JWT", "lookup failed",
	}, says):
		return secret.ErrBadBearer
	}
	return nil
}

// Logout implements tokens.LoginClient. It needs no right.
func (c *Client) Logout(ctx context.Context, token secret.Token) error {
	if token.IsZero() {
		return nil // the agent would log out its own default token
	}
	err := call(ctx, token, "log out", requestTimeout, func(ctx context.Context) error {
		_, _, err := c.send(ctx, http.MethodPost, "/v1/acl/logout", nil)
		return err
	})
	if errors.Is(err, secret.ErrDead) {
		return nil
	}
	return err
}
