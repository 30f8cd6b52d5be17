// Package lease describes leases, and computes when to renew, replace and revoke
// them. It does no I/O, reads no clock and draws no random numbers.
package lease

import (
	"errors"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// ErrBusy matches an error with which an issuer asks for the same request a
// little later.
var ErrBusy = errors.New("the issuer is busy")

// OutageError is an error of an issuer that may be down.
type OutageError interface {
	error
	// Outage returns IssuerStatus.Outage as it was at the request, or zero if no outage is the cause.
	Outage() int
}

// Lease is a Consul token together with what is needed to renew and revoke it.
type Lease struct {
	Token secret.Token
	ID    string // empty for a token that has no lease
	// Issuer is the IssuerStatus.Name of whoever made it. Vault leaves it empty.
	Issuer string
	Term   Term

	// A lease dies with the login that made it, if one did.
	Parent     secret.Fingerprint
	ParentEnds time.Time
}

// Parent is the login with which an issuer makes leases.
type Parent struct {
	ID    secret.Fingerprint // empty while there is no login
	Token secret.Token       // so that it can be scrubbed from output
	Term  Term
	// Replaced says that the issuer logs in again by itself at Term.ReplaceAt.
	Replaced bool
}

// IssuerStatus is what is known of an issuer without asking it.
type IssuerStatus struct {
	Name        string       // for messages, such as "Vault"
	ProblemCode problem.Code // for a mint, renewal or revocation that fails
	IfUnknown   string       // the next step when Consul does not know a new token

	// Credentials changes when there may be another credential to mint with.
	Credentials int64

	// Outage numbers the issuer's present outage, or else its next. It grows when one ends.
	Outage int

	// DeadParent is the last login that was found dead.
	DeadParent secret.Fingerprint

	Parent   Parent
	Problems []problem.Problem
}
