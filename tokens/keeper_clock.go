package tokens

import (
	"context"
	"time"

	"regkeep/tokens/internal/timing"
	"regkeep/tokens/secret"
)

// While a Keeper runs, it counts on the monotonic clock. That does not last across a restart, and
// stands still while the machine is suspended. So after a reboot, a suspension or a step of the
// wall clock, the issuer is asked how long each lease has left.

// clockMoved reports whether the end of the lease may be another than its Term says.
func (rec *tokenRecord) clockMoved() bool {
	return rec.leased() && !rec.Term.Ends.IsZero() && timing.ClockMoved(rec.Clock)
}

// rebase puts the times of a stored record on the monotonic clock.
func (rec *tokenRecord) rebase(now time.Time) {
	if rec.Term.Renewed.After(now) {
		rec.Clock = time.Time{}
	}
	rec.Term = rec.Term.Rebased(now)
	switch {
	case rec.clockMoved():
		rec.ParentEnds = time.Time{}
	case !rec.ParentEnds.IsZero():
		rec.ParentEnds = now.Add(rec.ParentEnds.Sub(now))
	}
}

// noteLife takes what the Consul servers have just said of a token that they know.
func (rec *tokenRecord) noteLife(life secret.Lifetime) {
	const slack = 2 * time.Second
	rec.Life, rec.outlivedLife = life, time.Since(life.Expires) > slack
}

// confirmTerms renews the leases whose clock has moved, before anything is decided by their ends.
// It reports no failure, since a lease may have long to live. The next renewal or mint does.
func (k *Keeper) confirmTerms(ctx context.Context) {
	for _, rec := range k.tokens.all() {
		from := k.issuerOf(rec)
		if from == nil || rec.Dead || !rec.clockMoved() || ctx.Err() != nil || !k.nextWake.Due(rec.renewal.At) {
			continue
		}
		if rec.renew(ctx, from) == nil && rec == k.tokens.Current && rec.Term.Over(time.Now()) {
			k.checks.wanted = true
		}
	}
}
