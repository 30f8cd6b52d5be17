// Package tokens obtains Consul tokens and sees each one through its life.
//
// A Source says where tokens come from, and a Sink where they go. A source whose
// tokens have leases has an issuer, which renews and revokes them. A Keeper holds
// the tokens of one role, each of which passes through three stages:
//
//	pending   obtained and recorded; the Consul servers and the agent have not confirmed it
//	current   the one to use; put in the sinks and announced by the command
//	retiring  replaced, but kept alive until the caller releases it and the
//	          overlap has passed; then its lease is revoked
//
// The package has no Consul client. It is handed an Inspector, and is told by
// SetInUse when nothing depends on a retiring token any more. Only the
// Inspector's secret.ErrDead makes a current token dead: an empty file, a time-out or
// the end of a lease does not, since an issuer that is down revokes nothing.
//
// # Crashes
//
// Every change is written to the Store before it is acted on, so a new Keeper
// carries on where the last one stopped, also while the issuer is down. It
// verifies or revokes a pending lease, runs the command if that had not yet
// succeeded, and counts every retiring token as in use. Stopping revokes nothing.
//
// # Caveats
//
// A lease whose reply was lost, or that was minted in the instant before a crash, is not
// recorded and lives until it expires. If the process dies while Vault is minting, Vault may
// record no lease at all, so a mint's answer is waited for: see Store.Close.
// While the Store cannot be written work goes on from memory, and a crash then forgets
// what happened since. The command may run twice for one token.
//
// Only a mint has a goroutine of its own. Renewals, revocations, Consul and the sinks are
// called from the Keeper's, so one that hangs delays its other work by a time-out.
package tokens

import (
	"context"
	"slices"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// supplyValid is the next step for a token without a lease that Consul does not know.
const supplyValid = "supply a valid token for this cluster: its SecretID, not its AccessorID or a Vault or Nomad token"

// reachConsul is the next step when Consul gives no clear answer.
const reachConsul = "check that the agent is up and the cluster has a leader"

// Inspector asks Consul about a token. Every method is safe to repeat.
type Inspector interface {
	// Lifetime returns secret.ErrDead if the servers do not know the token. Any other error says nothing about it.
	Lifetime(ctx context.Context, token secret.Token) (secret.Lifetime, error)
	// Accepts returns secret.ErrDead if the local agent does not know the token. An agent
	// may remember that, so ask only about a token that the servers know.
	Accepts(ctx context.Context, token secret.Token) error
	// Accessor returns "" and no error for a token that the servers do not know.
	Accessor(ctx context.Context, token secret.Token) (string, error)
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
	Ready   bool   // there is a current token, not known to be dead
	Source  string // for people
	Current secret.Token
	// CurrentSource is where Current came from. It is not Source from a change of the settings until the next token.
	CurrentSource string
	Leased        bool      // Current has a lease that can be revoked
	Dead          bool      // Current is known to be dead
	Expires       time.Time // unless renewed; zero if unknown
	Rotates       time.Time // zero if unknown
	Retiring      []Retiring
	Full          bool                 // the next rotation cuts short the overlap of a retiring token
	Revoking      []secret.Fingerprint // leases that are given up, and not yet revoked
	// CutOff are tokens that Force revoked while in use. SetInUse(false) removes one.
	CutOff    []secret.Fingerprint
	Rotations int               // since the Store was opened
	Problems  []problem.Problem // at most one for each code; the Keeper does not log them
	// FitToStart is set only with Options.StartsAgent. It is when Consul or the issuer was last
	// asked about Current, and zero while that token is gone or about to be replaced.
	// Suspect has them asked again.
	FitToStart time.Time
}

// Holds reports whether a token is the current one or is retiring.
func (s State) Holds(token secret.Fingerprint) bool {
	isIt := func(old Retiring) bool { return old.Token.Fingerprint() == token }
	return s.Current.Fingerprint() == token || slices.ContainsFunc(s.Retiring, isIt)
}

// Ended reports whether the keeper is done with a token. It has then revoked the token, or has let go
// of one that it cannot revoke. An issuer also reports success for a lease that it has lost, so only
// Consul can say that the token is dead.
func (s State) Ended(token secret.Fingerprint) bool {
	return !s.Holds(token) && !slices.Contains(s.Revoking, token)
}

// OldLeases lists the leases that are yet to be revoked, other than the current one.
func (s State) OldLeases() []secret.Fingerprint {
	leases := slices.Clone(s.Revoking)
	for _, old := range s.Retiring {
		if old.Leased {
			leases = append(leases, old.Token.Fingerprint())
		}
	}
	return leases
}

// Retiring is a token that has been replaced.
type Retiring struct {
	Token    secret.Token
	Source   string
	Leased   bool // it will be revoked, not just forgotten
	Dead     bool // known to be dead, or past its expiry
	Released bool // the last call of SetInUse said false
	Expires  time.Time
	// Expired says that it is only past its expiry. It may work yet, if its issuer is down.
	Expired bool
	// NoOverlap says that it is to be revoked as soon as it is released.
	NoOverlap bool
	// NoIssuer says that its lease cannot be revoked, since the issuer has left the settings.
	NoIssuer bool

	overlapEndsBy time.Time
}
