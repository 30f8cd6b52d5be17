package intent

import (
	"crypto/sha256"
	"encoding/hex"
	"time"

	"regkeep/registry/consul"
	"regkeep/registry/rights"
	"regkeep/tokens/secret"
)

// Workload is someone else's token that expires, with the services that it registered.
type Workload struct {
	// Digest is of the whole token. A fingerprint is too short to grant anything by.
	Digest  string    `json:"digest"`
	Expires time.Time `json:"expires"`
	// Alive is when the leader last knew it, shortly before it expired.
	Alive time.Time `json:"alive,omitzero"`
	// At most one of these two is ever set, and it stays.
	Extended bool `json:"extended,omitempty"`
	Revoked  bool `json:"revoked,omitempty"`

	// Wanted has the rights that Consul is asked about before the token expires. Had has those
	// that it allowed at the last asking. Both are replaced, never changed.
	Wanted []consul.Right `json:"wanted,omitempty"`
	Had    []consul.Right `json:"had,omitempty"`

	Services []WorkloadService `json:"services"` // replaced, never changed
}

// Unasked is true of a record from a release that did not ask about rights.
func (w Workload) Unasked() bool { return len(w.Wanted) == 0 }

// MayUse returns nil if the token that stands in for s may be used for these rights.
func (w Workload) MayUse(s WorkloadService, uses []consul.Right) error {
	had := w.Had
	if w.Unasked() {
		had = []consul.Right{consul.WriteOn(s.Name)} // Consul accepted its registration
	}
	return rights.Check(rights.Loan{
		Party:  rights.Party{Had: had, Withdrawn: w.Revoked || s.Ended},
		Lender: rights.Lender{Name: s.Role, Lasting: true},
		Uses:   uses, Stored: true,
	})
}

// WorkloadService is one service of a Workload.
type WorkloadService struct {
	ID   string `json:"id"`
	Name string `json:"name"`
	Role string `json:"role"` // of the token that stands in
	// Gone is since when the agent has not had it. Nomad brings an ID back when a task restarts.
	Gone time.Time `json:"gone,omitzero"`
	// Ended is set once Nomad has said that its allocation has ended, or it is on a newer token of its owner's.
	Ended bool `json:"ended,omitempty"`
}

// DigestOf returns a token's Workload.Digest.
func DigestOf(token secret.Token) string {
	sum := sha256.Sum256([]byte(token.Reveal()))
	return hex.EncodeToString(sum[:])
}
