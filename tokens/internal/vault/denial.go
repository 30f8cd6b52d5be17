package vault

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/secret"
)

// This file finds out what a 403 means. Vault gives that status to a dead token, and to one whose
// policy lacks a rule. OpenBao gives the same words too, and so does its standby to a token that
// it has not heard of yet. The Session's methods here need loginLock.

const (
	// listMounts needs no policy, and no token. It refuses only a token that Vault does not know.
	listMounts = "sys/internal/ui/mounts"
	// longestLag is how long a standby may take to hear of a login.
	longestLag = 30 * time.Second
)

// errLagging matches lease.ErrBusy.
var errLagging = fmt.Errorf("this Vault node does not know the token of the new login yet, "+
	"as when a standby lags (%w); if this lasts, give the address of the active node", lease.ErrBusy)

// standing is what Vault shows of a token.
type standing int

const (
	unclear     standing = iota
	inspectable          // it lives, and may look itself up
	weak                 // it lives, and may not
	unknown              // it is dead, or this node has not heard of it yet
)

// standingOf also returns the result of the token's lookup.
func (s *Session) standingOf(ctx context.Context, token secret.Token) (standing, lease.Term, error) {
	term, err := s.lookUp(ctx, token)
	switch {
	case err == nil:
		return inspectable, term, nil
	case invalidToken(err):
		return unknown, term, err
	case !answered(err, http.StatusForbidden):
		return unclear, term, err
	}
	_, listErr := s.client.do(ctx, request{token: token, path: listMounts})
	if listErr == nil {
		// A standby may have caught up since the lookup.
		if term, err := s.lookUp(ctx, token); err == nil {
			return inspectable, term, nil
		}
		return weak, term, err
	}
	if answered(listErr, http.StatusForbidden) {
		// A proxy may refuse the path to everyone.
		if _, listErr := s.client.do(ctx, request{path: listMounts}); listErr == nil {
			return unknown, term, err
		}
	}
	return unclear, term, err
}

// dropIfDead forgets the login if the 403 means that it is dead. It returns errLagging if the login
// is too new to tell.
func (s *Session) dropIfDead(ctx context.Context, refusal error) error {
	dead, err := s.isDead(ctx, refusal)
	if !dead {
		return err
	}
	s.config.Log.Warn("the Vault token is dead, and its leases with it", "vault_token_fingerprint", string(s.login.ID))
	s.losses.Died(time.Since(s.login.Term.Start))
	// A proxy that has just started refuses too, while its last token lives on.
	if _, ofProxy := s.config.Method.(follower); !ofProxy {
		s.mu.Lock()
		s.deadParent = s.login.ID
		s.mu.Unlock()
	}
	s.setLogin(nil)
	return nil
}

func (s *Session) isDead(ctx context.Context, refusal error) (bool, error) {
	l := *s.login
	if invalidToken(refusal) {
		return true, nil
	}
	if l.Inspectable {
		_, err := s.lookUp(ctx, l.Token.Token)
		return answered(err, http.StatusForbidden), nil
	}
	switch found, _, _ := s.standingOf(ctx, l.Token.Token); {
	case found == inspectable:
		// It could not look itself up before, so the refusal may have come from a standby that lagged.
		l.Inspectable = true
		s.setLogin(&l)
		return false, errLagging
	case found == unknown && s.mayLag(l):
		return false, errLagging
	case found == unclear:
		return l.Term.Over(time.Now()), nil
	default:
		return found == unknown, nil
	}
}

// mayLag reports whether a standby may be yet to hear of the login.
func (s *Session) mayLag(l login) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	isNew := time.Since(l.Term.Start) < longestLag && !l.Term.Over(time.Now())
	return s.traits.makesTokens && isNew && s.workedWith != l.ID
}

func invalidToken(err error) bool { return answered(err, http.StatusForbidden, "invalid token") }
