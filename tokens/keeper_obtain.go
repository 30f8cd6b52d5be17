package tokens

import (
	"context"
	"errors"
	"slices"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// mints paces the requests for new leases.
type mints struct {
	retry  timing.Retry
	pace   timing.Pace
	last   time.Time
	losses timing.Losses
	// credentials is IssuerStatus.Credentials, as last seen.
	credentials int64
	// call is the one request that is under way, or nil.
	call    *mintCall
	ownCall bool // this keeper made the call, not an earlier one
	overdue bool // that has been reported
	// lost is when a mint last failed in a way that may have left a token.
	lost time.Time
	// refused says that the last mint failed for another cause than an outage.
	refused bool
	// shared is the pace of the keeper's Pool, or nil.
	shared *sharedMintPace
	// lastDead is the last token whose death has ended a backoff.
	lastDead secret.Fingerprint
}

// followLogins carries the lifetime of each issuer's login over to its leases, and ends the
// backoffs whose cause has gone.
func (k *Keeper) followLogins() {
	for _, i := range k.issuers {
		status := i.Status()
		for _, rec := range k.tokens.all() {
			if rec.issuerName() == status.Name {
				rec.renewal.FollowOutage(status.Outage)
			}
			switch rec.Parent {
			case "":
			case status.Parent.ID:
				rec.ParentEnds = status.Parent.Term.Ends
			case status.DeadParent:
				rec.ParentEnds = wait.Earliest(rec.ParentEnds, time.Now())
			}
		}
	}
	if i := k.Source.issuer(); i != nil {
		status := i.Status()
		if status.Parent.ID != "" && status.Parent.ID != k.parent.ID || status.Credentials != k.mints.credentials {
			k.mints.retry = timing.Retry{}
		}
		k.mints.retry.FollowOutage(status.Outage)
		k.parent, k.mints.credentials = status.Parent, status.Credentials
	}
}

// followDemand retires the tokens of an unwanted role.
func (k *Keeper) followDemand() {
	if !k.unwanted.Load() {
		return
	}
	k.abandonPending("it is no longer needed")
	k.retireCurrent()
	k.enforceBound()
	for _, job := range []string{jobMint, jobNewToken, jobCurrentToken} {
		k.problems.Clear(job)
	}
	k.answer(false, nil)
}

func (k *Keeper) retireCurrent() {
	if k.tokens.Current != nil {
		k.tokens.Retiring, k.tokens.Current = append(k.tokens.Retiring, k.tokens.Current), nil
	}
}

// obtain gets a pending token from the source, if one is needed.
func (k *Keeper) obtain(ctx context.Context) {
	switch {
	case k.unwanted.Load():
	case k.Source.issuer() != nil:
		k.mintIfDue(ctx)
	case k.sourceChanged.Swap(false):
		k.read(ctx)
	}
}

// read looks at a source that has no leases.
func (k *Keeper) read(ctx context.Context) {
	rec, err := obtainRecord(ctx, k.Source)
	if err != nil {
		k.problems.Put(jobRead, problem.TokenFile, err.Error())
		k.abandonPending("")
		k.answer(false, err)
		return
	}
	k.problems.Clear(jobRead)
	switch current, pending := k.tokens.Current, k.tokens.Pending; {
	case rec.Token.IsZero():
		k.answer(false, nil)
	case current != nil && current.Token == rec.Token:
		current.Source = rec.Source
		k.abandonPending("")
		if current.Dead {
			err = errors.New(k.deadMessage())
		}
		k.answer(false, err)
	case pending == nil || pending.Token != rec.Token:
		rec.Reason = "read from " + rec.Source
		k.setPending(rec)
	}
}

func (k *Keeper) mintIfDue(ctx context.Context) {
	if k.tokens.Pending != nil || k.mints.call != nil {
		return
	}
	k.followLogins()
	k.followDeath()
	at, reason := k.nextRotation()
	gap, scheduled := k.mints.losses.Gap(), false
	switch current := k.tokens.Current; {
	case len(k.waiting) > 0:
		at, reason, gap = time.Time{}, "requested", timing.MinGap
	case current == nil:
		reason = "there was no token"
	case current.Dead:
		at, reason = time.Time{}, "the token is dead"
	case k.unvouched:
		at, reason = time.Time{}, "the Consul agent is down, and must not start on a token that may have been deleted"
	case at.IsZero() || !k.nextWake.Reached(at):
		k.problems.Clear(jobMint)
		k.problems.Clear(jobNewToken)
		return
	default:
		scheduled = true
		if k.needsEarlierLease() {
			at = lease.Delayed(at, current.expires(), k.RotateEvery)
		}
	}
	if !k.nextWake.Due(at, k.mints.retry.At, k.mints.last.Add(gap)) {
		return
	}
	if scheduled {
		// After an outage a revocation may be waiting out its own backoff.
		for _, rec := range k.tokens.Retiring {
			rec.revocation.At = time.Time{}
		}
		k.retire(ctx)
	}
	if len(k.waiting) > 0 {
		k.askAgain()
	}
	k.startMint(ctx, reason)
}

// followDeath ends the backoff when the current token has died. An issuer that is down revokes
// nothing, so it is probably back. Its answer to this keeper then ends the backoffs of all others.
func (k *Keeper) followDeath() {
	if current := k.tokens.Current; current != nil && current.Dead && current.fingerprint() != k.mints.lastDead {
		k.mints.lastDead = current.fingerprint()
		k.mints.retry.EndOutage()
		k.askAgain()
	}
}

func (k *Keeper) askAgain() {
	if i, ok := k.Source.issuer().(cautiousIssuer); ok {
		i.AskAgain()
	}
}

// schedule is false if there is no current token, or the source mints none.
func (k *Keeper) schedule() (lease.Schedule, bool) {
	current := k.tokens.Current
	if current == nil || k.Source.issuer() == nil {
		return lease.Schedule{}, false
	}
	return lease.Schedule{
		Current: current.lease(), SourceChanged: current.Source != k.Source.name(), Parent: k.parent, Every: k.interval(), Spread: rolename.IsOfService(k.Role()),
	}, true
}

// mostInUse is how many retiring leases may be in use before -rotate-every waits for one to end.
const mostInUse = 32

// interval is RotateEvery, or zero while that has to wait.
func (k *Keeper) interval() time.Duration {
	if len(k.tokens.Retiring) >= mostInUse {
		return 0
	}
	return k.RotateEvery
}

// nextRotation returns when and why a living current token is to be replaced by a
// new lease. The time is zero for never.
func (k *Keeper) nextRotation() (at time.Time, reason string) {
	schedule, ok := k.schedule()
	if !ok {
		return time.Time{}, ""
	}
	at, cause := schedule.Next()
	switch cause {
	case lease.SourceChanged:
		reason = "the source changed"
	case lease.NewLogin:
		reason = "new " + k.Source.issuer().Status().Name + " login"
	case lease.RunningOut:
		reason = "the lease is running out"
	case lease.ClockMoved:
		reason = "its end is not known after a reboot or a step of the clock"
	case lease.Interval:
		reason = "-rotate-every"
	}
	return at, reason
}

// needsEarlierLease reports whether a living, retiring lease may not be revoked yet.
func (k *Keeper) needsEarlierLease() bool {
	return slices.ContainsFunc(k.tokens.Retiring, func(rec *tokenRecord) bool {
		_, free := k.revokeAt(rec)
		return rec.leased() && !rec.gone(time.Now()) && !free
	})
}
