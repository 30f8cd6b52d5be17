package vault

import (
	"context"
	"time"

	"regkeep/tokens/secret"
)

// Method is one way to log in. The Session renews the login, stores it, retries
// and reports. It calls logIn and resume with loginLock held.
type Method interface {
	traits() traits
	// logIn makes one attempt. It may return s.login to keep that.
	logIn(ctx context.Context, s *Session) (*login, error)
	// resume returns the token of a stored login, or false if this method, with its
	// present settings, did not make that login. It sends no request.
	resume(stored login) (secret.Token, bool)
}

// traits are the fixed facts about a Method.
type traits struct {
	// files hold the credentials. A change to one ends the wait after a failed login.
	files []string
	// followsFiles says that a change to one calls for logIn even while the login lives.
	followsFiles bool
	// makesTokens says that each login makes a new Vault token. The Session then
	// stores the token and logs in again before it ends. Otherwise someone else
	// supplies the token, and only its fingerprint is stored.
	makesTokens bool
	// locksOut says that refused logins lock other nodes out.
	locksOut bool
	// supplyAnother is the next step when a token that someone else supplies ends.
	supplyAnother string
}

// follower is a Method whose token someone else renews, and replaces without notice.
type follower interface {
	// lookAgainAt is when logIn is to be called again, although l lives.
	lookAgainAt(l login) time.Time
}

// receiver is a Method whose file must be dealt with as soon as it changes.
type receiver interface {
	// receive is safe to repeat.
	receive(ctx context.Context, s *Session) error
}

// lateReader is a Method that has no use for its files between two logins.
type lateReader interface {
	// checkFiles returns why the next login could not read what it needs. It sends no request.
	checkFiles() error
}

// spender is a Method whose credential may be good for one login only.
type spender interface {
	// wouldSpend reports whether a login might use up what the daemon, which has the
	// given login, needs for its next.
	wouldSpend(s *Session, daemons login) bool
}
