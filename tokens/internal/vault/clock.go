package vault

import (
	"context"
	"errors"
	"net/http"
	"time"

	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
)

// clockMoved reports whether the login's end may be another than its Term says, as after a reboot,
// a suspension or a step of the clock.
func (l *login) clockMoved() bool { return !l.Term.Ends.IsZero() && timing.ClockMoved(l.Clock) }

// rebase puts the times of a stored login on the monotonic clock.
func (l *login) rebase(now time.Time) {
	if l.Term.Renewed.After(now) {
		l.Clock = time.Time{}
	}
	l.Term = l.Term.Rebased(now)
}

// confirmTerm asks Vault how long the login has left, if the clock has moved. It needs loginLock.
func (s *Session) confirmTerm(ctx context.Context, next *timing.NextWake) {
	_, othersRenew := s.config.Method.(follower)
	if othersRenew || s.login == nil || !s.login.clockMoved() || !next.Due(s.renewals.At) {
		return
	}
	actual, err := s.lookUp(ctx, s.login.Token.Token)
	if answered(err, http.StatusForbidden) {
		_ = s.dropIfDead(ctx, err) // one that is too new to tell is treated like one that may not look itself up
	}
	if s.login == nil || ctx.Err() != nil {
		return
	}
	if e, ok := errors.AsType[*requestError](err); ok && (e.showsVaultDown() || e.busy()) {
		s.renewals.FailedWith(err, timing.IssuerPace())
		s.problems.Put(jobRenewLogin, problem.Vault, explain(err, "find out how long the Vault token has left", "").Error())
		return
	}
	l := *s.login
	if err == nil {
		l.Term.Renewed, l.Term.Ends, l.Term.Unsure = actual.Renewed, actual.Ends, false
	} else {
		l.Term = l.Term.Unknown(time.Now())
	}
	l.Term, l.Clock = l.Term.Rebased(time.Now()), timing.ClockSetting()
	s.setLogin(&l)
}
