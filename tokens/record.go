package tokens

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/privatefile"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// tokenRecord is one Consul token and what is known of it. It is stored in the
// leases file.
type tokenRecord struct {
	Token  privatefile.Token `json:"token"`
	Source string            `json:"source"`
	Lease  string            `json:"lease,omitzero"`
	Issuer string            `json:"issuer,omitzero"` // see issuerName
	Term   lease.Term        `json:"term"`
	Life   secret.Lifetime   `json:"life,omitzero"` // as Consul sees it, by the servers' clock
	// Clock is the timing.ClockSetting under which the Term was last reported.
	Clock time.Time `json:"clock,omitzero"`

	// A lease dies with the login that made it.
	Parent     secret.Fingerprint `json:"parent,omitzero"`
	ParentEnds time.Time          `json:"parent_ends,omitzero"`

	Reason    string `json:"reason,omitzero"` // why it was obtained, or given up
	Dead      bool   `json:"dead,omitzero"`
	NoOverlap bool   `json:"no_overlap,omitzero"`
	Forced    bool   `json:"forced,omitzero"` // to be revoked even while in use
	// Unconfirmed is set for a token that became current while Consul could not be asked, until it has been.
	Unconfirmed bool `json:"unconfirmed,omitzero"`

	renewal, revocation timing.Retry
	// outlivedLife says that Consul knew the token after Life.Expires, so this machine's clock is ahead.
	outlivedLife bool
}

func (rec *tokenRecord) fingerprint() secret.Fingerprint { return rec.Token.Fingerprint() }

func (rec *tokenRecord) leased() bool { return rec.Lease != "" }

func (rec *tokenRecord) lease() lease.Lease {
	return lease.Lease{Token: rec.Token.Token, ID: rec.Lease, Issuer: rec.Issuer, Term: rec.Term, Parent: rec.Parent, ParentEnds: rec.ParentEnds}
}

// issuerName says who made the lease, and so who can renew and revoke it.
func (rec *tokenRecord) issuerName() string { return cmp.Or(rec.Issuer, unnamedIssuer) }

// renew updates the term, or after a failure puts off the next attempt.
func (rec *tokenRecord) renew(ctx context.Context, from issuer) error {
	asked, moved := rec.lease(), rec.clockMoved()
	asked.Term.Unsure = asked.Term.Unsure || moved
	term, err := from.Renew(ctx, asked)
	if err != nil {
		rec.renewal.FailedWith(err, timing.IssuerPace())
		return err
	}
	if moved && term.Unsure { // the issuer has not said how long is left
		term = term.Unknown(time.Now())
	}
	rec.Term, rec.Clock, rec.renewal = term.Rebased(time.Now()), timing.ClockSetting(), timing.Retry{}
	return nil
}

// expires is the first of the known ends, or zero. A lease's Term is by this machine's clock,
// so the servers' time is used only for a token that has no lease.
func (rec *tokenRecord) expires() time.Time {
	if rec.leased() || rec.outlivedLife {
		return wait.Earliest(rec.Term.Ends, rec.ParentEnds)
	}
	return rec.Life.Expires
}

func (rec *tokenRecord) renewable(now time.Time) bool {
	return rec.leased() && !rec.Dead && rec.Term.Renewable() && !rec.Term.Over(now)
}

// gone reports whether the token is known to be dead, or is past its expiry.
func (rec *tokenRecord) gone(now time.Time) bool { return rec.Dead || lease.Passed(rec.expires(), now) }

// roleTokens is all the tokens of one role.
type roleTokens struct {
	Current  *tokenRecord   `json:"current,omitempty"`
	Pending  *tokenRecord   `json:"pending,omitempty"`
	Retiring []*tokenRecord `json:"retiring,omitempty"` // oldest first
	Unwanted []*tokenRecord `json:"unwanted,omitempty"` // leases that only await revocation

	// CutOff are tokens that were given up while in use, for as long as they are.
	CutOff []secret.Fingerprint `json:"cut_off,omitempty"`

	// Announced is the last token for which the sinks and the command succeeded.
	Announced secret.Fingerprint `json:"announced,omitzero"`

	rotations int
}

// kept lists the tokens that may be in use, or soon will be.
func (r *roleTokens) kept() []*tokenRecord {
	var list []*tokenRecord
	for _, rec := range []*tokenRecord{r.Current, r.Pending} {
		if rec != nil {
			list = append(list, rec)
		}
	}
	return append(list, r.Retiring...)
}

func (r *roleTokens) all() []*tokenRecord { return append(r.kept(), r.Unwanted...) }

func (r *roleTokens) empty() bool {
	return r.Current == nil && r.Pending == nil && len(r.Retiring)+len(r.Unwanted)+len(r.CutOff) == 0
}

// whole reports whether every record has a token.
func (r *roleTokens) whole() bool {
	return !slices.ContainsFunc(r.all(), func(rec *tokenRecord) bool { return rec == nil || rec.Token.IsZero() })
}

// lasting is what outlasts a Keeper.
func (rec *tokenRecord) lasting() (kept tokenRecord) {
	if rec != nil {
		kept = *rec
	}
	kept.renewal, kept.revocation = timing.Retry{}, timing.Retry{}
	return kept
}

// clone copies what outlasts a Keeper.
func (r *roleTokens) clone() roleTokens {
	c := *r
	c.Retiring, c.Unwanted, c.CutOff = slices.Clone(r.Retiring), slices.Clone(r.Unwanted), slices.Clone(r.CutOff)
	stages := []*tokenRecord{r.Current, r.Pending}
	for _, list := range [][]*tokenRecord{stages, c.Retiring, c.Unwanted} {
		for i, rec := range list {
			if rec != nil {
				list[i] = new(rec.lasting())
			}
		}
	}
	c.Current, c.Pending = stages[0], stages[1]
	return c
}

// equal reports whether the two have the same clone. It is cheap enough for every step.
func (r *roleTokens) equal(other *roleTokens) bool {
	same := func(a, b *tokenRecord) bool { return a.lasting() == b.lasting() }
	return same(r.Current, other.Current) && same(r.Pending, other.Pending) &&
		slices.EqualFunc(r.Retiring, other.Retiring, same) && slices.EqualFunc(r.Unwanted, other.Unwanted, same) &&
		slices.Equal(r.CutOff, other.CutOff) && r.Announced == other.Announced && r.rotations == other.rotations
}

// storedAlike also holds if they differ only in what no file has, such as the monotonic clock.
func (r *roleTokens) storedAlike(other *roleTokens) bool {
	a, _ := json.Marshal(r)
	b, err := json.Marshal(other)
	return err == nil && bytes.Equal(a, b)
}
