package tokens

import (
	"context"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/privatefile"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/secret"
)

// Source is where a role's tokens come from. Each kind has a file of its own,
// source_KIND.go.
type Source interface {
	// name is for people, and tells whether a stored token came from here.
	name() string
	// obtain reads the token. If the source has an issuer, every call mints a new one,
	// and a request that has been sent is waited for even if ctx ends.
	obtain(ctx context.Context) (lease.Lease, error)
	// watch calls changed whenever there is reason to look again, or the issuer's
	// Status is another. It returns when ctx ends, if not before.
	watch(ctx context.Context, changed func())
	// issuer returns nil if the tokens have no leases.
	issuer() issuer
}

// issuer looks after the leases that a Source has minted. Its methods are safe
// for concurrent use. An error names the cause and the next step.
type issuer interface {
	// Status never waits for I/O.
	Status() lease.IssuerStatus
	// Renew returns the new term. That the lease has ended, or cannot be extended,
	// shows in the term and is no error.
	Renew(context.Context, lease.Lease) (lease.Term, error)
	// Revoke is idempotent: a lease that is already gone is no error.
	Revoke(context.Context, lease.Lease) error
}

// cautiousIssuer is implemented by an issuer that holds requests back while it is down.
type cautiousIssuer interface {
	// AskAgain lets the next request through. It does not block.
	AskAgain()
}

// parentLogin is implemented by an issuer whose leases die with a login of its
// own. It keeps that login alive where no Keeper runs.
type parentLogin interface {
	// BeginLoan counts one more user of the login. It fails only when ctx has ended.
	BeginLoan(context.Context) error
	// EndLoan undoes BeginLoan, and may log out after the last.
	EndLoan(context.Context)
	// RenewLoginIfDue notes in next when to call it again.
	RenewLoginIfDue(ctx context.Context, next *timing.NextWake)
}

// parentOf returns a parentLogin that does nothing if the issuer has none.
func parentOf(i issuer) parentLogin {
	if parent, ok := i.(parentLogin); ok {
		return parent
	}
	return noParent{}
}

type noParent struct{}

func (noParent) BeginLoan(context.Context) error                   { return nil }
func (noParent) EndLoan(context.Context)                           {}
func (noParent) RenewLoginIfDue(context.Context, *timing.NextWake) {}

// unleased is what obtain returns for a token that has no lease.
func unleased(token secret.Token) lease.Lease {
	now := time.Now()
	return lease.Lease{Token: token, Term: lease.Term{Start: now, Renewed: now}}
}

// obtainRecord asks the source for a token.
func obtainRecord(ctx context.Context, source Source) (*tokenRecord, error) {
	l, err := source.obtain(ctx)
	if err != nil {
		return nil, err
	}
	return &tokenRecord{
		Token: privatefile.Token{Token: l.Token}, Source: source.name(),
		Lease: l.ID, Issuer: l.Issuer, Term: l.Term, Parent: l.Parent, ParentEnds: l.ParentEnds,
		Clock: timing.ClockSetting(),
	}, nil
}
