package tokens

import (
	"context"
	"slices"
	"time"
)

const (
	maxRetiring = 3
	maxCutOff   = 32
	// maxUnwanted is reached only if Vault keeps minting and never revokes.
	maxUnwanted = 32
)

func (k *Keeper) renewLeases(ctx context.Context) {
	if k.leases == nil {
		return
	}
	failing := false
	for _, h := range k.ring.kept() {
		if !h.renewable(time.Now()) {
			continue
		}
		if k.alarm.due(h.Term.renewAt(), h.renewal.at) {
			err := k.leases.renew(ctx, h)
			if ctx.Err() != nil {
				return
			}
			if err != nil {
				h.renewal.failed(vaultPace())
				k.troubles.set("renew", codeVault, err.Error())
			} else {
				h.renewal = retry{}
			}
			if h == k.ring.Current && h.Term.over(time.Now()) {
				k.checks.wanted = true
			}
		}
		failing = failing || !h.renewal.at.IsZero()
	}
	if !failing {
		k.troubles.clear("renew")
	}
}

// revokeAt returns when a retiring token may go, or false while it is needed.
func (k *Keeper) revokeAt(h *held) (time.Time, bool) {
	released, ok := k.releasedAt(h.fingerprint())
	if !ok {
		return time.Time{}, false
	}
	if h.Dead || h.Term.over(time.Now()) {
		return released, true
	}
	handedOver, ok := k.handedOver(h)
	if !ok {
		return time.Time{}, false
	}
	start := latest(released, handedOver)
	if h.NoOverlap {
		return start, true
	}
	at := start.Add(k.opts.Overlap)
	if h.leased() {
		// The overlap is cut to end before the lease does, and by the next rotation.
		next, _ := k.schedule()
		at = earliest(at, next)
		if ends := h.expires(); !ends.IsZero() {
			at = earliest(at, ends.Add(-min(ends.Sub(h.Term.Start)/10, time.Second)))
		}
	}
	return at, true
}

// retire revokes and forgets the tokens whose time has come.
func (k *Keeper) retire(ctx context.Context) {
	r := &k.ring
	var retiring, unwanted []*held
	for _, h := range r.Retiring {
		k.alarm.reached(h.expires()) // State changes then
		reason := "its entries have moved and the overlap is over"
		if h.gone(time.Now()) {
			reason = "it is dead and no longer in use"
		} else if h.NoOverlap {
			reason = "its entries have moved, and no overlap was wanted"
		}
		at, free := k.revokeAt(h)
		if !free && h.Forced && !k.handover.firstRun() {
			k.giveUp(h, "-force was given")
		} else if !free || !k.alarm.due(at, h.revocation.at) || !k.dispose(ctx, h, reason) {
			retiring = append(retiring, h)
		}
	}
	for _, h := range r.Unwanted {
		if !k.alarm.due(h.revocation.at) || !k.dispose(ctx, h, h.Reason) {
			unwanted = append(unwanted, h)
		}
	}
	r.Retiring, r.Unwanted = retiring, unwanted
	if !slices.ContainsFunc(r.all(), func(h *held) bool { return h.revocation.waits != nil }) {
		k.troubles.clear("revoke")
	}
}

// dispose ends a token's lease, and reports whether it can be forgotten.
func (k *Keeper) dispose(ctx context.Context, h *held, reason string) bool {
	switch {
	case !h.leased():
		k.record("drop", h.fingerprint(), reason)
	case h.Term.over(time.Now()):
		k.opts.Store.leaseEnded(h.Token.Token, h.Term.Ends.Add(expiryLag))
		k.record("drop", h.fingerprint(), "its lease has ended")
	case k.leases == nil:
		k.record("drop", h.fingerprint(), "Vault is no longer the source, so its lease is left to expire")
	default:
		if err := k.leases.revoke(ctx, h.Lease); err != nil {
			h.revocation.failed(vaultPace())
			if ctx.Err() == nil {
				k.troubles.set("revoke", codeVault, err.Error())
			}
			return false
		}
		k.opts.Store.leaseEnded(h.Token.Token, time.Now())
		k.record("revoke", h.fingerprint(), reason)
	}
	return true
}

// condemn queues a token for revocation, whatever still uses it.
func (k *Keeper) condemn(h *held, reason string) {
	h.Reason = reason
	r := &k.ring
	if r.Unwanted = append(r.Unwanted, h); len(r.Unwanted) > maxUnwanted {
		k.record("drop", r.Unwanted[0].fingerprint(), "too many revocations have failed, so its lease is left to expire")
		r.Unwanted = r.Unwanted[1:]
	}
	k.alarm.again()
}
