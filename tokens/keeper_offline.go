package tokens

import (
	"context"
	"errors"
	"time"

	"regkeep/tokens/secret"
)

// This file has what a Keeper does while Consul cannot be asked about a token.
//
// The readers of a sink need a living token whether or not the local agent runs. An agent with
// auto_encrypt even opens its API only once it has one. So a keeper cannot always wait for Consul.

// freshFor is how long a lease that was made while the agent was down counts as alive for that reason.
const freshFor = 5 * time.Second

// vouchWithoutConsul does what can be done to know that the agent's next start finds a living token.
// A renewal shows that the lease has not been revoked. But it succeeds even if the token has been
// deleted in Consul, so if the agent is down, an older lease is replaced as well.
func (k *Keeper) vouchWithoutConsul(ctx context.Context, current *tokenRecord, unasked error) {
	if !k.StartsAgent || !k.checks.askIssuer {
		return
	}
	if from := k.issuerOf(current); from != nil && current.leased() && !current.gone(time.Now()) {
		_ = current.renew(ctx, from) // without an answer, the known end stands
		k.followLogins()
		fresh := current.Unconfirmed && time.Since(current.Term.Start) < freshFor
		if errors.Is(unasked, secret.ErrNoAnswer) && !fresh {
			k.unvouched = true
		}
	}
	k.checks.askIssuer, k.checked = false, time.Now()
}

// currentIsEnding reports whether the current token must be replaced, other than for RotateEvery.
func (k *Keeper) currentIsEnding() bool {
	if current := k.tokens.Current; current == nil || k.isGone(current) || k.unvouched {
		return true
	}
	schedule, leased := k.schedule()
	schedule.Every = 0
	at, _ := schedule.Next()
	return leased && !at.IsZero() && k.nextWake.Reached(at)
}

// isGone also asks for a step when the token expires.
func (k *Keeper) isGone(rec *tokenRecord) bool {
	return rec.Dead || !rec.expires().IsZero() && k.nextWake.Reached(rec.expires())
}

// promoteUnverified makes the pending token current if Consul could not be asked about
// it, and it is needed. It is verified as soon as Consul answers.
func (k *Keeper) promoteUnverified() bool {
	pending, unasked := k.tokens.Pending, k.checks.unasked
	if unasked == nil || pending.gone(time.Now()) || !k.neededUnverified(pending, errors.Is(unasked, secret.ErrNoAnswer)) {
		return false
	}
	pending.Reason += "; Consul could not be asked about it"
	pending.Unconfirmed = true
	k.promote()
	k.checks.wanted = true
	k.checks.askIssuer, k.checked = true, time.Time{} // it may have been revoked while it was pending
	return true
}

func (k *Keeper) neededUnverified(pending *tokenRecord, agentDown bool) bool {
	switch {
	case !pending.leased():
		// Nothing tells when a file's old token dies. But a mistake in the file must not
		// reach an agent that is running.
		return k.StartsAgent && agentDown
	case agentDown && len(k.waiting) > 0:
		return true
	}
	wanted := k.StartsAgent || agentDown && k.announces()
	return wanted && k.currentIsEnding()
}

// fitToStart is State.FitToStart.
func (k *Keeper) fitToStart() time.Time {
	current := k.tokens.Current
	if !k.StartsAgent || current == nil || k.isGone(current) || k.checks.denied {
		return time.Time{}
	}
	if k.currentIsEnding() && !k.mints.retry.HasFailed() {
		return time.Time{} // a better one is on its way
	}
	return k.checked
}
