package vault

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/privatefile"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// The Session's methods in this file need loginLock.

const lookupSelf = "auth/token/lookup-self"

// The keys of Session.problems.
const (
	jobLogIn      = "log in"
	jobRenewLogin = "renew login"
	jobReceive    = "receive"
	jobLoginEnds  = "login ends"
	jobReadFiles  = "read files"
)

// login is the Vault token that leases are made with: their parent. It is stored
// in the leases file.
type login struct {
	Token privatefile.Token  `json:"token,omitzero"` // stored only if the method makes tokens
	ID    secret.Fingerprint `json:"id"`
	Vault string             `json:"vault"`            // address, namespace and mount
	Role  secret.Fingerprint `json:"role_id,omitzero"` // the role that it logged in as
	Term  lease.Term         `json:"term"`
	// Clock is the timing.ClockSetting under which the Term was last reported.
	Clock time.Time `json:"clock,omitzero"`

	// Credential is the fingerprint of what it logged in with: see idOf.
	Credential secret.Fingerprint `json:"credential,omitzero"`

	// Inspectable says that it has looked itself up, so that a refused lookup
	// proves that it is dead. OpenBao and old Vaults do not say so themselves.
	Inspectable bool `json:"inspectable,omitzero"`

	shared bool // it is the login of the daemon beside this command
}

func newLogin(token secret.Token, term lease.Term, inspectable bool) *login {
	return &login{Token: privatefile.Token{Token: token}, ID: token.Fingerprint(), Term: term, Inspectable: inspectable}
}

// storedLogin returns the zero login if the store has none that can be decoded.
func storedLogin(store Store) login {
	var l login
	if json.Unmarshal(store.Login(), &l) != nil {
		return login{}
	}
	return l
}

func (s *Session) identity() string {
	return fmt.Sprintf("%s %s %s", s.client.api.Address(), s.client.api.Namespace(), s.config.Mount)
}

// resume takes up the stored login, if this configuration could have made it.
func (s *Session) resume() {
	s.login = s.resumeFrom(s.config.Store)
	if s.sparing {
		s.login = s.daemonsLogin()
	}
}

func (s *Session) resumeFrom(store Store) *login {
	stored := storedLogin(store)
	token, ok := s.config.Method.resume(stored)
	if !ok || stored.Vault != s.identity() {
		return nil
	}
	stored.Token.Token = token
	stored.rebase(time.Now())
	return &stored
}

// setLogin takes nil for no login.
func (s *Session) setLogin(l *login) {
	s.login, s.renewals = l, timing.Retry{}
	s.problems.Clear(jobRenewLogin)
	// The store reports and retries a failed write.
	_ = s.saveLogin()
}

func (s *Session) saveLogin() error {
	if s.login == nil {
		return s.config.Store.SaveLogin(nil, s.parent())
	}
	stored := *s.login
	if !s.traits.makesTokens {
		stored.Token = privatefile.Token{}
	}
	encoded, err := json.Marshal(stored)
	if err != nil {
		return err
	}
	return s.config.Store.SaveLogin(encoded, s.parent())
}

// maintain is one step of Run.
func (s *Session) maintain(ctx context.Context, next *timing.NextWake) {
	if s.filesChanged.Swap(false) {
		s.fileIsNewer, s.logins = s.traits.followsFiles, timing.Retry{}
		s.received, s.receipts = false, timing.Retry{}
		s.filesRead = false
		s.client.outages.tryNow()
	}
	s.confirmTerm(ctx, next)
	_ = s.renewIfDue(ctx, next) // Status shows the failure
	if s.needsLogin(next) {
		s.logInIfDue(ctx, next)
	} else {
		s.problems.Clear(jobLogIn)
	}
	s.receiveIfDue(ctx, next)
	s.reportEnd(next)
	s.reportFiles(next)
}

// endWaitsIfBack ends the backoffs that an outage has caused, if that is over or may be.
func (s *Session) endWaitsIfBack() {
	outage, mayBeBack := s.client.outages.current(), s.mayBeBack.Swap(false)
	for _, retry := range []*timing.Retry{&s.logins, &s.renewals, &s.receipts} {
		if mayBeBack {
			retry.EndOutage()
		}
		retry.FollowOutage(outage)
	}
}

func (s *Session) needsLogin(next *timing.NextWake) bool {
	if s.login == nil || s.fileIsNewer {
		return true
	}
	if f, ok := s.config.Method.(follower); ok {
		return s.login.clockMoved() || next.Reached(f.lookAgainAt(*s.login))
	}
	if s.login.clockMoved() {
		return false // a login may use up a secret ID, so confirmTerm comes first
	}
	replaceAt := s.login.Term.ReplaceAt()
	return s.traits.makesTokens && !replaceAt.IsZero() && next.Reached(replaceAt)
}

// loginIsEnding reports whether the login is due to be replaced.
func (s *Session) loginIsEnding() bool { return lease.Passed(s.login.Term.ReplaceAt(), time.Now()) }

// receiveIfDue has a receiver deal with its changed file. While there is no login,
// the method's logIn does that.
func (s *Session) receiveIfDue(ctx context.Context, next *timing.NextWake) {
	r, ok := s.config.Method.(receiver)
	if !ok || s.login == nil || s.received {
		s.problems.Clear(jobReceive)
		return
	}
	if !next.Due(s.receipts.At) {
		return
	}
	err := r.receive(ctx, s)
	s.received = err == nil
	if err == nil {
		s.problems.Clear(jobReceive)
	} else if ctx.Err() == nil {
		s.receipts.FailedWith(err, timing.IssuerPace())
		s.problems.Put(jobReceive, problem.Vault, err.Error())
	}
}

// reportEnd warns of a supplied token that is about to end. Whoever writes a token
// file normally replaces the token before that.
func (s *Session) reportEnd(next *timing.NextWake) {
	l := s.login
	if l == nil || s.traits.makesTokens || l.clockMoved() || l.Term.WarnAt().IsZero() || !next.Reached(l.Term.WarnAt()) {
		s.problems.Clear(jobLoginEnds)
		return
	}
	s.problems.Put(jobLoginEnds, problem.Vault, fmt.Sprintf("the Vault token cannot be renewed past %s, and its Consul tokens die with it; %s",
		l.Term.Ends.UTC().Format(time.RFC3339), s.traits.supplyAnother))
}

// reportFiles warns of a file that the next login will need, and that has been unreadable for a while.
func (s *Session) reportFiles(next *timing.NextWake) {
	r, ok := s.config.Method.(lateReader)
	if !ok || s.filesRead {
		return
	}
	err := r.checkFiles()
	if err == nil {
		s.filesRead, s.unreadableSince = true, time.Time{}
		s.problems.Clear(jobReadFiles)
		return
	}
	s.unreadableSince = cmp.Or(s.unreadableSince, time.Now())
	if next.Reached(s.unreadableSince.Add(timing.ReplaceTakes)) {
		s.problems.Put(jobReadFiles, problem.Vault, "the next login to Vault will fail: "+err.Error())
	}
}

// logInIfDue keeps the present login, if any, when it fails.
func (s *Session) logInIfDue(ctx context.Context, next *timing.NextWake) {
	if !next.Due(s.logins.At) {
		return
	}
	l, err := s.config.Method.logIn(ctx, s)
	if err != nil {
		s.loginErr = err
		s.logins.FailedWith(err, timing.IssuerPace())
		if ctx.Err() == nil {
			s.problems.Put(jobLogIn, problem.Vault, err.Error())
		}
		return
	}
	s.problems.Clear(jobLogIn)
	s.fileIsNewer, s.logins = false, timing.Retry{At: time.Now().Add(s.losses.Gap())}
	// This is returned only if the login is gone before another is due.
	s.loginErr = errors.New("the Vault token died right after the login; check the token's TTL and number of uses")
	if l == s.login {
		return
	}
	l.Vault, l.Clock = s.identity(), timing.ClockSetting()
	if s.login != nil && s.login.ID == l.ID {
		renewed := !l.Term.Ends.Equal(s.login.Term.Ends)
		s.login = l
		if renewed {
			s.setLogin(l)
		}
		return
	}
	if s.login != nil {
		s.losses = timing.Losses{} // the last one lived until it was replaced
	}
	s.setLogin(l)
	s.config.Log.Info("logged in to Vault", "vault_token_fingerprint", string(l.ID), "ttl", l.Term.Grant.String())
}

func (s *Session) lookUp(ctx context.Context, token secret.Token) (lease.Term, error) {
	start := time.Now()
	answer, err := s.client.do(ctx, request{token: token, path: lookupSelf})
	if err != nil {
		return lease.Term{}, err
	}
	return termOf(answer, start), nil
}

// termOf reads the answer to a request for lookupSelf that began at start.
func termOf(answer reply, start time.Time) lease.Term {
	renewable, _ := answer.Data["renewable"].(bool)
	ttl := answer.duration("ttl")
	if answer.Data["expire_time"] != nil {
		ttl = max(ttl, time.Millisecond) // in its last second the TTL reads 0, as for a token without end
	}
	term := lease.NewTerm(start, ttl, renewable, rand.Float64())
	term.Grant = answer.duration("creation_ttl")
	return term
}

// renewIfDue returns the failure that it has put among the problems, if any.
func (s *Session) renewIfDue(ctx context.Context, next *timing.NextWake) error {
	_, othersRenew := s.config.Method.(follower)
	if othersRenew || s.login == nil || !s.login.Term.Renewable() || !next.Due(s.login.Term.RenewAt(), s.renewals.At) {
		return nil
	}
	renewed := *s.login
	term, err := s.renewSelf(ctx, renewed)
	if err == nil {
		renewed.Term = term
		s.setLogin(&renewed)
		return nil
	}
	if answered(err, http.StatusForbidden) {
		err = cmp.Or(s.dropIfDead(ctx, err), err)
	}
	if s.login == nil || ctx.Err() != nil {
		return nil
	}
	err = explain(err, "renew the Vault token", `give it the default policy, or update on "auth/token/renew-self"`)
	s.renewals.FailedWith(err, timing.IssuerPace())
	s.problems.Put(jobRenewLogin, problem.Vault, err.Error())
	return err
}

// renewSelf returns the login's new term. That it cannot be extended is no error.
func (s *Session) renewSelf(ctx context.Context, l login) (lease.Term, error) {
	start := time.Now()
	answer, err := s.client.do(ctx, request{token: l.Token.Token, path: "auth/token/renew-self", body: noParameters{}})
	var actual lease.Term
	if err == nil && answer.cached {
		// The cache renews the token itself, and repeats an old answer.
		actual, err = s.lookUp(ctx, l.Token.Token)
	}
	switch {
	case err == nil && !actual.Ends.IsZero():
		return l.Term.Observed(start, time.Until(actual.Ends)), nil
	case err == nil && answer.Auth != nil:
		return l.Term.Extended(start, seconds(answer.Auth.LeaseDuration), answer.Auth.Renewable), nil
	case err == nil || answered(err, http.StatusBadRequest):
		l.Term.Final = true
		return l.Term, nil
	}
	return l.Term, err
}
