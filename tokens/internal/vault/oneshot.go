package vault

import (
	"cmp"
	"context"
	"os"
	"path/filepath"

	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// OneShot prepares the session for a command that runs once, perhaps beside the
// daemon that owns stateDir. DaemonStore reads that daemon's store anew at each
// call. Call OneShot before any other method.
func (s *Session) OneShot(stateDir string, daemonStore func() Store) {
	s.client.retries, s.sparing = true, true
	s.daemonDir, s.daemonStore = stateDir, daemonStore
	if !s.traits.locksOut {
		return // one more login harms nobody, and shows whether the cause is mended
	}
	if _, err := os.Stat(filepath.Join(stateDir, "lock")); err == nil {
		s.refusals.Dirs = append(s.refusals.Dirs, stateDir)
	}
	if cache, err := os.UserCacheDir(); err == nil {
		s.refusals.Dirs = append(s.refusals.Dirs, filepath.Join(cache, "regkeep"))
	}
}

// SpendCredential lets a command that runs once use a credential that may be good
// for one use. Call it right after OneShot.
func (s *Session) SpendCredential() { s.sparing = false }

// SharesLogin reports whether the daemon's login stands in for one that might use up a credential.
func (s *Session) SharesLogin(ctx context.Context) (shares bool) {
	_ = s.locked(ctx, func() { shares = s.login != nil && s.login.shared }) // it fails only when ctx has ended
	return shares
}

// daemonsLogin returns nil unless it is needed to spare a credential.
func (s *Session) daemonsLogin() *login {
	method, canSpend := s.config.Method.(spender)
	l := s.resumeFrom(s.daemonStore())
	if !canSpend || l == nil || !method.wouldSpend(s, *l) {
		return nil
	}
	l.shared = true
	return l
}

// sharedDir is the daemon's state directory, which a command that runs once only reads.
func (s *Session) sharedDir() string { return cmp.Or(s.config.StateDir, s.daemonDir) }

// daemonHolds reports whether a Consul or Vault token is that of a daemon beside
// this command.
func (s *Session) daemonHolds(token secret.Token) bool {
	if s.daemonStore == nil {
		return false
	}
	store := s.daemonStore()
	return storedLogin(store).ID == token.Fingerprint() || store.Holds(token)
}

// BeginLoan counts one more user of the login. It fails only when ctx has ended.
func (s *Session) BeginLoan(ctx context.Context) error {
	return s.locked(ctx, func() { s.loans++ })
}

// EndLoan undoes BeginLoan. After the last loan it revokes a Vault token that this
// session made and that no file keeps.
func (s *Session) EndLoan(ctx context.Context) {
	_ = s.locked(ctx, func() { // it fails only when ctx has ended
		s.loans--
		if s.loans > 0 || s.login == nil || s.login.shared || !s.traits.makesTokens || s.config.StateDir != "" {
			return
		}
		// A login that cannot be revoked expires, and nobody else has it.
		_, _ = s.client.do(ctx, request{token: s.login.Token.Token, path: "auth/token/revoke-self", body: noParameters{}})
		s.setLogin(nil)
		s.logins = timing.Retry{}
	})
}

// RenewLoginIfDue renews the login for a caller that does not call Run. It logs a
// failure, since such a caller shows no Status.
func (s *Session) RenewLoginIfDue(ctx context.Context, next *timing.NextWake) {
	_ = s.locked(ctx, func() { // it fails only when ctx has ended
		if err := s.renewIfDue(ctx, next); err != nil {
			s.renewalWarnings.Do(func() { s.config.Log.Warn("token problem", "code", problem.Vault, "problem", err.Error()) })
		}
	})
}
