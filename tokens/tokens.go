// Package tokens obtains Consul tokens and sees each one through its life.
//
// A Source says where tokens come from: a file, a fixed value, or Vault's
// Consul secrets engine. A Keeper holds the tokens of one role, each of which
// passes through three stages:
//
//	pending   obtained and recorded; the Consul servers and the agent have not confirmed it
//	current   the one to use; written to the sink and announced by the command
//	retiring  replaced, but kept alive until the caller releases it and the
//	          overlap has passed; then its lease is revoked
//
// The package knows nothing of Consul. It is handed a Verifier, and is told by
// SetInUse when nothing depends on a retiring token any more. Only the
// Verifier's ErrDead makes a current token dead: an empty file, a time-out or
// the end of a lease does not, since a Vault that is down revokes nothing.
//
// # Crashes
//
// Every change is written to the Store before it is acted on, so a new Keeper
// carries on where the last one stopped, also while Vault is down. It verifies
// or revokes a pending lease, runs the command if that had not yet succeeded,
// and counts every retiring token as in use. Stopping revokes nothing.
//
// # Other nodes
//
// Vault is shared, so a login that it refused is not repeated, not even by the
// next process, and nothing that a cache may have given twice is revoked.
//
// # Caveats
//
// A lease whose reply from Vault was lost, or that was minted in the instant
// before a crash, is not recorded and lives until it expires. While the Store
// cannot be written work goes on from memory, and a crash then forgets what
// happened since. The command may run twice for one token. Vault and Consul
// are asked from the Keeper's one goroutine, so a server that hangs delays its
// other work by a time-out.
package tokens

import (
	"context"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/tokens/secret"
)

// ErrDead is what a Verifier returns, or wraps, when the Consul servers say
// that a token does not exist.
var ErrDead = secret.ErrDead

// Verifier asks the Consul servers about a token.
type Verifier interface {
	// Verify returns nil if the servers know the token and ErrDead if they do
	// not. Any other error is no verdict. It is safe to repeat.
	Verify(ctx context.Context, token secret.Token) error
}

// Inspector is a Verifier that can tell more. Every method is safe to repeat.
type Inspector interface {
	// Lifetime is Verify with the token's times.
	Lifetime(ctx context.Context, token secret.Token) (secret.Lifetime, error)
	// Accepts returns ErrDead if the local agent does not know the token. An agent
	// may remember that, so ask only about a token that the servers know.
	Accepts(ctx context.Context, token secret.Token) error
	// Accessor returns "" and no error for a token that the servers do not know.
	Accessor(ctx context.Context, token secret.Token) (string, error)
}

// Options configure a Keeper. Role, Source and Verifier are required.
type Options struct {
	Role     string // "registration" or "cleanup"; the key in the Store
	Source   Source
	Verifier Verifier
	Store    *Store // nil keeps nothing across restarts

	// Inspector, if set, is asked in place of the Verifier.
	Inspector Inspector
	// Vault, if set, renews and revokes the leases left from an earlier Source.
	Vault *Vault

	Sink     string // the file that each new token is written to
	OnRotate string // the shell command that runs after that

	RotateEvery time.Duration // the longest a lease stays current; 0 for no limit
	Overlap     time.Duration // how long a released token lives on
	DryRun      bool          // write no sink and run no command

	Log     hclog.Logger
	Record  func(Event) // receives the history
	Changed func()      // says that State has changed; must not block
}

// Event is one line of history.
type Event struct {
	// Action is mint, activate (a role's first token), rotate, dead, on-rotate,
	// revoke or drop (forgotten without a revocation).
	Action string
	Role   string
	Reason string
	Token  secret.Fingerprint
}

// State is what a Keeper holds at one moment.
type State struct {
	Ready    bool   // there is a current token, not known to be dead
	Source   string // for people
	Current  secret.Token
	Dead     bool      // Current is known to be dead
	Expires  time.Time // unless renewed; zero if unknown
	Rotates  time.Time // zero if unknown
	Retiring []Retiring
	Full     bool // the next rotation gives up a retiring token
	Revoking int  // leases that are given up, and not yet revoked
	// CutOff are tokens that were given up while in use. SetInUse(false) removes one.
	CutOff    []secret.Fingerprint
	Rotations int       // since the Store was opened
	Problems  []Problem // at most one for each code
}

// Retiring is a token that has been replaced.
type Retiring struct {
	Token    secret.Token
	Source   string
	Leased   bool // it will be revoked, not just forgotten
	Dead     bool // known to be dead, or past its expiry
	Released bool // SetInUse(false) was the last word on it
	Expires  time.Time
	// NoOverlap says that it is to be revoked as soon as it is released.
	NoOverlap bool
}

// Problem is something that an operator should know. The Message names the
// cause and the next step.
type Problem struct{ Code, Message string }

// The codes of Problems. They are stable.
const (
	codeFile       = "token-file"
	codeInvalid    = "token-invalid"
	codeUnverified = "token-unverified"
	codeDead       = "token-dead"
	codeExpiring   = "token-expiring"
	codeRevived    = "token-revived"
	codeCutOff     = "token-cut-off"
	codeVault      = "vault"
	codeCommand    = "on-rotate"
	codeSink       = "token-sink"
	codeState      = "state"
)
