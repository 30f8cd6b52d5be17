package vault

import (
	"context"
	"errors"
	"net/http"
	"time"

	"regkeep/tokens/internal/timing"
	"regkeep/tokens/wait"
)

// This file has how a Session's users get at its login.

// loginPatience is how long the daemon's mints, renewals and revocations wait for a login that is
// under way. It is longer than requestTimeout, so that such a request's own error gets through.
const loginPatience = requestTimeout + 5*time.Second

var errLoginOverdue = errors.New("the login has no answer from Vault yet, and is still waited for; " +
	"see the log of Vault, and of any proxy before it")

// locked runs f with loginLock held, and then brings Status up to date.
func (s *Session) locked(ctx context.Context, f func()) error {
	if err := s.lock(ctx, nil); err != nil {
		return err
	}
	s.runAndUnlock(f)
	return nil
}

// lockedUntil is locked for an f that may log in. It returns an error when ctx ends or the
// deadline comes, and f may then go on. The deadline may be nil.
func (s *Session) lockedUntil(ctx context.Context, deadline <-chan time.Time, f func()) error {
	if err := s.lock(ctx, deadline); err != nil {
		return err
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		s.runAndUnlock(f)
	}()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-deadline:
		return errLoginOverdue
	}
}

func (s *Session) lock(ctx context.Context, deadline <-chan time.Time) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case s.loginLock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-deadline:
		return errLoginOverdue
	}
}

func (s *Session) runAndUnlock(f func()) {
	defer func() { <-s.loginLock }()
	if !s.resumed {
		s.resumed = true
		s.resume()
	}
	s.endWaitsIfBack()
	f()
	s.publish()
}

// withLogin calls f with the present login. It waits for another only if there is none.
func (s *Session) withLogin(ctx context.Context, f func(login) error) error {
	s.mu.Lock()
	present := s.shownLogin
	s.mu.Unlock()
	if present != nil {
		return s.withThisLogin(ctx, *present, f)
	}
	first, err := s.loginAfter(ctx, login{}, nil)
	if err != nil {
		return err
	}
	return s.withThisLogin(ctx, first, f)
}

// withThisLogin calls f with the login. If Vault refuses because that has died, it
// logs in and calls f once more; a refused request has minted nothing.
func (s *Session) withThisLogin(ctx context.Context, first login, f func(login) error) error {
	for start := time.Now(); ; {
		denial := f(first)
		if denial == nil {
			s.mu.Lock()
			s.workedWith = first.ID
			s.mu.Unlock()
		}
		if !answered(denial, http.StatusForbidden) {
			return denial
		}
		second, err := s.loginAfter(ctx, first, denial)
		// A command that runs once has no loop to try again.
		waitsForLag := errors.Is(err, errLagging) && s.client.retries && time.Since(start) < wrongNodePatience
		switch {
		case waitsForLag && wait.Sleep(ctx, timing.MinGap):
		case err != nil:
			return err
		case second.ID == first.ID:
			return denial
		default:
			return f(second)
		}
	}
}

// loginAfter returns a login, having dropped the refused one if it is dead.
func (s *Session) loginAfter(ctx context.Context, refused login, denial error) (login, error) {
	var deadline <-chan time.Time
	if !s.client.retries {
		deadline = time.After(loginPatience)
	}
	var found *login
	var failure error
	err := s.lockedUntil(ctx, deadline, func() {
		if denial != nil && s.login != nil && s.login.ID == refused.ID {
			failure = s.dropIfDead(ctx, denial)
		}
		if s.login == nil {
			s.logInIfDue(ctx, &timing.NextWake{})
		}
		if s.login == nil {
			failure = s.loginErr
		}
		found = s.login
	})
	switch {
	case err != nil:
		return login{}, err
	case failure != nil:
		return login{}, failure
	}
	return *found, nil
}
