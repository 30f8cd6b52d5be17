package tokens

import (
	"context"
	"slices"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/wait"
)

const (
	// maxRetiring is how many tokens retire at once, unless more leases are in use.
	maxRetiring = 3
	maxCutOff   = 32
	// maxUnwanted is reached only if the issuer keeps minting and never revokes.
	maxUnwanted = 32
)

// issuerOf returns nil if the lease's issuer is no longer configured.
func (k *Keeper) issuerOf(rec *tokenRecord) issuer {
	for _, i := range k.issuers {
		if i.Status().Name == rec.issuerName() {
			return i
		}
	}
	return nil
}

func (k *Keeper) renewLeases(ctx context.Context) {
	failing := false
	for _, rec := range k.tokens.kept() {
		from := k.issuerOf(rec)
		if from == nil || !rec.renewable(time.Now()) {
			continue
		}
		if k.nextWake.Due(rec.Term.RenewAt(), rec.renewal.At) {
			err := rec.renew(ctx, from)
			if ctx.Err() != nil {
				return
			}
			if err != nil {
				k.problems.Put(jobRenew, from.Status().ProblemCode, err.Error())
			}
			// A renewal succeeds even if the token has been deleted in Consul. Entries would
			// show that, but a sink's readers cannot.
			if rec == k.tokens.Current && (rec.Term.Over(time.Now()) || err == nil && k.announces()) {
				k.checks.wanted = true
			}
		}
		failing = failing || rec.renewal.HasFailed()
	}
	if !failing {
		k.problems.Clear(jobRenew)
	}
}

// revokeAt returns when a retiring token may go, or false while it is needed.
func (k *Keeper) revokeAt(rec *tokenRecord) (time.Time, bool) {
	released, ok := k.releasedAt(rec.fingerprint())
	if !ok {
		return time.Time{}, false
	}
	if rec.Dead || rec.Term.Over(time.Now()) {
		return released, true
	}
	unneeded, ok := k.unneededSince(rec)
	if !ok {
		return time.Time{}, false
	}
	start := wait.Latest(released, unneeded)
	if rec.NoOverlap {
		return start, true
	}
	return wait.Earliest(start.Add(k.Overlap), k.overlapEndsBy(rec)), true
}

// overlapEndsBy cuts the overlap of a lease to end before the lease does, and by the next rotation. Zero is never.
func (k *Keeper) overlapEndsBy(rec *tokenRecord) time.Time {
	if !rec.leased() {
		return time.Time{}
	}
	next, _ := k.nextRotation()
	return wait.Earliest(next, lease.RevokeBy(rec.Term.Start, rec.expires()))
}

// retire revokes and forgets the tokens whose time has come.
func (k *Keeper) retire(ctx context.Context) {
	if k.Provisional {
		return
	}
	var retiring, unwanted []*tokenRecord
	for _, rec := range k.tokens.Retiring {
		if !k.retireIfDue(ctx, rec) {
			retiring = append(retiring, rec)
		}
	}
	for _, rec := range k.tokens.Unwanted {
		ended := k.nextWake.Due(rec.revocation.At) && k.endLease(ctx, rec, rec.Reason)
		if !ended {
			unwanted = append(unwanted, rec)
		}
	}
	k.tokens.Retiring, k.tokens.Unwanted = retiring, unwanted
	if !slices.ContainsFunc(k.tokens.all(), func(rec *tokenRecord) bool { return rec.revocation.HasFailed() }) {
		k.problems.Clear(jobRevoke)
	}
}

// retireIfDue reports whether the token is to be removed from Retiring.
func (k *Keeper) retireIfDue(ctx context.Context, rec *tokenRecord) bool {
	k.nextWake.Reached(rec.expires()) // asks for a step then, since State changes
	at, free := k.revokeAt(rec)
	if !free && rec.Forced && !k.sinkState.firstRun() {
		k.giveUp(rec, "-force was given")
		return true
	}
	if !free || !k.nextWake.Due(at, rec.revocation.At) {
		return false
	}
	reason := "its entries have moved and the overlap is over"
	if rec.Dead {
		reason = "it is dead and no longer in use"
	} else if rec.gone(time.Now()) {
		reason = "it has expired and is no longer in use"
	} else if rec.NoOverlap {
		reason = "its entries have moved, and no overlap was wanted"
	}
	return k.endLease(ctx, rec, reason)
}

// endLease ends a token's lease, and reports whether it can be forgotten.
func (k *Keeper) endLease(ctx context.Context, rec *tokenRecord, reason string) bool {
	if k.Ending != nil {
		k.Ending(rec.Token.Token)
	}
	from := k.issuerOf(rec)
	switch {
	case !rec.leased():
		k.record("drop", rec.fingerprint(), reason)
	case from == nil:
		if rec.Term.Over(time.Now()) {
			k.Store.leaseEnded(k.Role(), rec.Token.Token, time.Now().Add(expiryLag))
		}
		k.record("drop", rec.fingerprint(), rec.issuerName()+" is no longer the source, so it is not revoked; its lease is left to expire")
	case rec.Term.Over(time.Now()) && !k.stillWorks(ctx, rec):
		k.Store.leaseEnded(k.Role(), rec.Token.Token, time.Now().Add(expiryLag))
		k.record("drop", rec.fingerprint(), "its lease has ended")
	default:
		if err := from.Revoke(ctx, rec.lease()); err != nil {
			rec.revocation.Failed(timing.IssuerPace())
			if ctx.Err() == nil {
				k.problems.Put(jobRevoke, from.Status().ProblemCode, err.Error())
			}
			return false
		}
		k.Store.leaseEnded(k.Role(), rec.Token.Token, time.Now())
		switch alive, err := k.outlivesRevocation(ctx, rec); {
		case err != nil:
			k.record("revoke", rec.fingerprint(), reason+"; Consul could not be asked to confirm it")
		case alive:
			k.record("drop", rec.fingerprint(), rec.issuerName()+" has accepted its revocation, but Consul still knows it")
		default:
			k.record("revoke", rec.fingerprint(), reason)
		}
	}
	return true
}

// stillWorks reports whether Consul is seen to know a token whose lease is over, as it does while
// the issuer is down. Such a token is revoked like any other, so that the cause is what gets reported.
func (k *Keeper) stillWorks(ctx context.Context, rec *tokenRecord) bool {
	return !rec.Dead && k.confirm(ctx, rec, false) == nil
}

// outlivesRevocation reports whether the Consul leader is seen to know a token that its issuer has
// just revoked. Vault reports success for a lease that it has lost.
func (k *Keeper) outlivesRevocation(ctx context.Context, rec *tokenRecord) (bool, error) {
	if rec.Dead {
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, verifyTimeout)
	defer cancel()
	accessor, err := k.Inspector.Accessor(ctx, rec.Token.Token)
	return accessor != "", err
}

// queueRevoke queues a token for revocation, whatever still uses it.
func (k *Keeper) queueRevoke(rec *tokenRecord, reason string) {
	rec.Reason = reason
	k.tokens.Unwanted = append(k.tokens.Unwanted, rec)
	if len(k.tokens.Unwanted) > maxUnwanted {
		k.record("drop", k.tokens.Unwanted[0].fingerprint(), "too many revocations have failed, so its lease is left to expire")
		k.tokens.Unwanted = k.tokens.Unwanted[1:]
	}
	k.nextWake.Now()
}
