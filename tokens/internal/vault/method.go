package vault

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// Method is one way to log in. The Session renews the login, stores it, retries
// and reports. It calls logIn and resume with loginLock held.
type Method interface {
	traits() traits
	// logIn makes one attempt. It may return s.login to keep that.
	logIn(ctx context.Context, s *Session) (*login, error)
	// resume returns the token of a stored login, or false if this method, with its
	// present credentials, did not make that login. It sends no request.
	resume(stored login) (secret.Token, bool)
}

// traits are the fixed facts about a Method.
type traits struct {
	// files hold the credentials. A change to one ends the wait after a failed login.
	files []string
	// makesTokens says that each login makes a new Vault token. The Session then
	// stores the token and logs in again before it ends. Otherwise someone else
	// supplies the token, and only its fingerprint is stored.
	makesTokens bool
	// supplyAnother is the next step when a token that someone else supplies ends.
	supplyAnother string
}

// loginPath is where a method that makes tokens sends its credentials.
func (s *Session) loginPath() string { return "auth/" + s.config.Mount + "/login" }

// sendLogin waits briefly for the answer even if ctx ends: a refusal has to be
// recorded, and a credential may be good for one use only.
func (s *Session) sendLogin(ctx context.Context, credentials body) (reply, error) {
	ctx, cancel := wait.Outlive(ctx, answerGrace)
	defer cancel()
	return s.client.do(ctx, request{path: s.loginPath(), body: credentials, unique: true})
}

// loginFrom checks the answer to a sendLogin that began at start.
func (s *Session) loginFrom(ctx context.Context, answer reply, start time.Time, methodName string) (*login, error) {
	if answer.Auth == nil || answer.Auth.ClientToken == "" {
		return nil, fmt.Errorf("%s gave no token; check that %s is mounted there and asks for no second factor", s.loginPath(), methodName)
	}
	token := secret.New(answer.Auth.ClientToken)
	if answer.cached || s.daemonHolds(token) {
		return nil, repeatedAnswer(s.loginPath())
	}
	_, err := s.lookUp(ctx, token)
	term := lease.NewTerm(start, seconds(answer.Auth.LeaseDuration), answer.Auth.Renewable, rand.Float64())
	return newLogin(token, term, !answered(err, http.StatusForbidden)), nil
}
