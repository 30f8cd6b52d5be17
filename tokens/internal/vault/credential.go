package vault

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/refusal"
	"regkeep/tokens/secret"
)

// credential is what a Method that makes tokens presents at one login.
type credential struct {
	name string // for messages, such as "this JWT"
	role secret.Fingerprint
	// text has all that is presented, in any form.
	text secret.Token
	body body
	// classify returns the next step for a failure, and whether the same login would fail again.
	classify func(err error) (next string, refused bool)
	// ifRefused is the next step for an earlier refusal whose cause is not known.
	ifRefused string
}

// roleOf tells the stored logins of two methods or roles apart.
func roleOf(method, role string) secret.Fingerprint {
	return secret.New(method + " " + role).Fingerprint()
}

func (s *Session) idOf(c credential) secret.Fingerprint {
	return secret.New(s.identity() + " " + c.text.Reveal()).Fingerprint()
}

// loginPath is where a method that makes tokens sends its credentials.
func (s *Session) loginPath() string { return "auth/" + s.config.Mount + "/login" }

// logInWith does not send what Vault has lately refused.
func (s *Session) logInWith(ctx context.Context, c credential) (*login, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	id := s.idOf(c)
	if earlier := s.refusals.Find(id, s.refusalWaits()); earlier.Holds() {
		return nil, fmt.Errorf("cannot log in at %s: Vault has refused %s; %s; %s", s.loginPath(), c.name, cmp.Or(earlier.Cause, c.ifRefused), earlier.Outlook())
	}
	start := time.Now()
	answer, err := s.sendLogin(ctx, c.body)
	if err != nil {
		return nil, s.afterFailure(ctx, c, err)
	}
	l, err := s.loginFrom(ctx, answer, start)
	if err != nil {
		return nil, err
	}
	s.refusals.Remove(id)
	l.Role, l.Credential = c.role, id
	return l, nil
}

// afterFailure records a refusal, and adds the next step to the error.
func (s *Session) afterFailure(ctx context.Context, c credential, err error) error {
	next, refused := c.classify(err)
	if needsToken(err) && s.nothingMounted(ctx) {
		next = fmt.Sprintf("no auth method is mounted at auth/%s; check -vault-auth-mount and -vault-namespace against vault auth list", s.config.Mount)
	}
	if !refused {
		return explain(err, "log in at "+s.loginPath(), next)
	}
	outlook := s.refusals.Add(s.idOf(c), s.refusalWaits(), next).Outlook()
	return fmt.Errorf("cannot log in at %s: %w; %s; %s", s.loginPath(), err, next, outlook)
}

func (s *Session) refusalWaits() refusal.Waits {
	if s.traits.locksOut {
		return refusal.Long()
	}
	return refusal.Short()
}

// nothingMounted reads the login path, which sends no credential. An auth method
// answers that it cannot be read, and any other path asks for a token.
func (s *Session) nothingMounted(ctx context.Context) bool {
	_, err := s.client.do(ctx, request{path: s.loginPath()})
	return needsToken(err)
}

// sendLogin waits for the answer even if ctx ends: a refusal has to be
// recorded, and a credential may be good for one use only.
func (s *Session) sendLogin(ctx context.Context, credentials body) (reply, error) {
	return s.client.do(ctx, request{path: s.loginPath(), body: credentials, makes: true})
}

// loginFrom checks the answer to a sendLogin that began at start.
func (s *Session) loginFrom(ctx context.Context, answer reply, start time.Time) (*login, error) {
	if answer.Auth == nil || answer.Auth.ClientToken == "" {
		return nil, fmt.Errorf("%s gave no token; check that the method of -vault-auth is mounted there, and asks for no second factor", s.loginPath())
	}
	token := secret.New(answer.Auth.ClientToken)
	if answer.cached || s.daemonHolds(token) {
		return nil, repeatedAnswer(s.loginPath())
	}
	_, err := s.lookUp(ctx, token)
	term := lease.NewTerm(start, seconds(answer.Auth.LeaseDuration), answer.Auth.Renewable, rand.Float64())
	return newLogin(token, term, err == nil), nil
}
