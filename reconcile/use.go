package reconcile

import (
	"iter"
	"maps"

	"regkeep/tokens/secret"
)

// TokenUse is what a step found out about the need for one token. Every decision to revoke rests on it.
type TokenUse struct {
	// users counts what needs the token. Maintenance checks do not.
	users int
	// waiting counts those of them that move by themselves after their next probe.
	waiting int
	// left is set if an entry left it in this step. The entry may have come to it in this step too.
	left bool
	// confirmed is set if a consistent full sync has run since it was replaced, and since an entry last left it.
	confirmed bool
}

// Held reports whether something is on the token that will not leave it by itself.
func (u TokenUse) Held() bool { return u.users > u.waiting }

// Waiting reports whether checks are on the token that move after their next probe.
func (u TokenUse) Waiting() bool { return u.waiting > 0 }

// Verdict says whether a replaced token may be revoked.
type Verdict int

// The verdicts.
const (
	// Unconfirmed says that nothing was seen to need it, which the leader has yet to confirm.
	Unconfirmed Verdict = iota
	// InUse says that something needs it, or did until just now.
	InUse
	// Free says that nothing needs it.
	Free
)

// Verdict says whether the token may be revoked. Checks that only wait for their probe can do
// without their token, since repairs follow their health. So they do not count if it is urgent.
func (u TokenUse) Verdict(urgent bool) Verdict {
	switch {
	case u.Held() || u.left || u.Waiting() && !urgent:
		return InUse
	case u.confirmed:
		return Free
	}
	return Unconfirmed
}

// uses is what a Report knows of all tokens.
type uses struct {
	users, waiting map[secret.Fingerprint]int
	left, unsynced map[secret.Fingerprint]bool
}

// Use returns what the step found out about a token.
func (r Report) Use(token secret.Fingerprint) TokenUse {
	return TokenUse{
		users: r.uses.users[token], waiting: r.uses.waiting[token], left: r.uses.left[token],
		confirmed: r.Complete && !r.uses.unsynced[token],
	}
}

// TokensInUse lists the tokens that anything on the node is known to need, in no order.
func (r Report) TokensInUse() iter.Seq[secret.Fingerprint] { return maps.Keys(r.uses.users) }

// Settled reports whether a full sync that was asked for has run, and has found no write owed or unconfirmed.
func (r Report) Settled(syncRequest uint64) bool {
	return r.SyncRequest >= syncRequest && r.Complete && !r.Busy && !r.Unconfirmed
}
