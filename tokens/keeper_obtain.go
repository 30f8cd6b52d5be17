package tokens

import (
	"context"
	"errors"
	"time"
)

const (
	// mintGap is the least time between two mints or two logins, whatever their reasons.
	mintGap = 500 * time.Millisecond
	// After freeLosses tokens in a row have died young the gap doubles with
	// each further one, up to longestMintGap.
	freeLosses     = 3
	diedYoung      = 5 * time.Minute
	longestMintGap = time.Minute
	// longestHold is how long a scheduled rotation waits for the last one.
	longestHold = 30 * time.Second
)

// mints paces the requests for new leases.
type mints struct {
	retry
	last   time.Time
	losses int
}

func lossGap(losses int) time.Duration {
	if losses <= freeLosses {
		return mintGap
	}
	return min(time.Second<<min(losses-freeLosses, 10), longestMintGap)
}

// followLogin carries the parent's lifetime over to its leases.
func (k *Keeper) followLogin() {
	l := k.leases.view().login
	if l.ID != "" && l.ID != k.login.ID {
		k.mints.retry = retry{}
	}
	k.login = l
	for _, h := range k.ring.all() {
		if l.ID != "" && h.Parent == l.ID {
			h.ParentEnds = l.Term.Ends
		}
	}
}

func (k *Keeper) obtain(ctx context.Context) {
	switch {
	case k.vault != nil:
		k.mint(ctx)
	case k.sourceChanged.Swap(false):
		k.read(ctx)
	}
}

// read looks at a source that has no leases.
func (k *Keeper) read(ctx context.Context) {
	h, err := k.opts.Source.obtain(ctx)
	if err != nil {
		k.troubles.set("read", codeFile, err.Error())
		k.abandonPending("")
		k.answer(false, err)
		return
	}
	k.troubles.clear("read")
	switch c, p := k.ring.Current, k.ring.Pending; {
	case h.Token.IsZero():
		k.answer(false, nil)
	case c != nil && c.Token == h.Token:
		c.Source = h.Source
		k.abandonPending("")
		if c.Dead {
			err = errors.New(k.deadMessage())
		}
		k.answer(false, err)
	case p == nil || p.Token != h.Token:
		k.ring.Pending, k.checks.pending = h, retry{}
	}
}

func (k *Keeper) mint(ctx context.Context) {
	if k.ring.Pending != nil {
		return
	}
	k.followLogin()
	at, reason := k.schedule()
	gap, scheduled := lossGap(k.mints.losses), false
	switch c := k.ring.Current; {
	case len(k.waiting) > 0:
		at, reason, gap = time.Time{}, "requested", mintGap
	case c == nil:
		reason = "there was no token"
	case c.Dead:
		at, reason = time.Time{}, "the token is dead"
	case at.IsZero() || !k.alarm.reached(at):
		k.troubles.clear("mint")
		k.troubles.clear("new token")
		return
	default:
		at, scheduled = k.holdUntil(at), true
	}
	if !k.alarm.due(at, k.mints.at, k.mints.last.Add(gap)) {
		return
	}
	if scheduled {
		// After an outage a revocation may be waiting out its own backoff.
		for _, h := range k.ring.Retiring {
			h.revocation.at = time.Time{}
		}
		k.retire(ctx)
	}

	h, err := k.opts.Source.obtain(ctx)
	if err != nil {
		if ctx.Err() == nil {
			k.mints.failed(vaultPace())
			k.troubles.set("mint", codeVault, err.Error())
			if !vaultBusy(err) { // else callers of Rotate wait for the retry
				k.answer(false, err)
			}
		}
		return
	}
	h.Reason = reason
	k.ring.Pending, k.checks.pending = h, retry{}
	k.mints.retry, k.mints.last = retry{}, time.Now()
	k.save()
	k.troubles.clear("mint")
	k.record("mint", h.fingerprint(), reason)
}

// schedule returns when and why a living current token is to be replaced by a
// new lease. The time is zero for never.
func (k *Keeper) schedule() (at time.Time, reason string) {
	c := k.ring.Current
	switch {
	case c == nil || k.vault == nil:
		return time.Time{}, ""
	case c.Source != k.opts.Source.name():
		return c.Term.Start, "the source changed"
	case k.login.ID != "" && k.login.ID != c.Parent:
		return latest(c.Term.Start, k.login.Term.Start), "new Vault login"
	}
	// When the parent ends first, a new lease would die at the same moment.
	parent := k.login.Term
	if !parent.Final || parent.Ends.IsZero() || parent.Ends.After(c.Term.Ends.Add(time.Second)) {
		at, reason = c.Term.replaceAt(), "the lease is running out"
	}
	if every := k.everyAt(); !every.IsZero() && earliest(at, every).Equal(every) {
		return every, "-rotate-every"
	}
	return at, reason
}

// everyAt is a little early, so that nodes started together drift apart.
func (k *Keeper) everyAt() time.Time {
	if k.opts.RotateEvery <= 0 {
		return time.Time{}
	}
	t := k.ring.Current.Term
	return between(t.Start, t.Start.Add(k.opts.RotateEvery), 0.9+0.1*t.Jitter)
}

// forecast is the next rotation if renewals go on working; zero if unknown.
func (k *Keeper) forecast() time.Time {
	c := k.ring.Current
	if c == nil || k.vault == nil {
		return time.Time{}
	}
	at, _ := k.schedule()
	if !c.Term.Final && at.Equal(c.Term.replaceAt()) {
		at = k.everyAt()
	}
	if k.vault.appRole() && k.login.Term.Final {
		at = earliest(at, k.login.Term.replaceAt())
	}
	return at
}

// holdUntil delays a rotation that is due at the given time while an earlier
// lease is alive, for as long as the current token can afford.
func (k *Keeper) holdUntil(at time.Time) time.Time {
	hold := longestHold
	if ends := k.ring.Current.expires(); !ends.IsZero() {
		hold = min(hold, ends.Sub(at)/4)
	}
	if k.opts.RotateEvery > 0 {
		hold = min(hold, k.opts.RotateEvery/2)
	}
	for _, h := range k.ring.Retiring {
		if _, free := k.revokeAt(h); h.leased() && !h.gone(time.Now()) && !free {
			return at.Add(hold)
		}
	}
	return at
}
