package tokens

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

const (
	verifyTimeout = 5 * time.Second
	// suspectGap is the least time between two checks that Suspect causes.
	suspectGap = time.Second
	// denialGap separates the two denials that make a current token dead:
	// one alone may come from a follower that lags.
	denialGap = 150 * time.Millisecond
	// A new token may be unknown for this long before it counts as invalid.
	// A leased one has only just been made; a file's is usually older.
	leaseKnownWithin = 10 * time.Second
	fileKnownWithin  = time.Second
	// agentKnowsWithin is how long the agent may refuse a new token before it is taken to remember a refusal.
	agentKnowsWithin = 500 * time.Millisecond
)

// checks paces the questions to the Consul servers.
type checks struct {
	current, pending timing.Retry
	wanted           bool // the current token is to be verified
	denied           bool // the last answer about it was secret.ErrDead
	askedAtExpiry    bool
	nextSuspicion    time.Time
	askIssuer        bool  // if Consul cannot be asked about the current token
	unasked          error // why Consul could not be asked about the pending token
	exchanged        bool  // a pending token has been given up for the agent's refusal
}

// errAgentLags does not mean that the token is dead: an old agent remembers for 30 s that it was shown
// a token before the token existed.
var errAgentLags = errors.New("the Consul servers know the token, but the local agent does not accept it yet")

// confirm asks the servers about a token, and notes its lifetime. With atAgent it
// then asks the local agent too.
func (k *Keeper) confirm(ctx context.Context, rec *tokenRecord, atAgent bool) error {
	ctx, cancel := context.WithTimeout(ctx, verifyTimeout)
	defer cancel()
	life, err := k.Inspector.Lifetime(ctx, rec.Token.Token)
	if err != nil {
		return err
	}
	if !life.Expires.IsZero() {
		rec.noteLife(life)
	}
	if !atAgent {
		return nil
	}
	err = k.Inspector.Accepts(ctx, rec.Token.Token)
	if errors.Is(err, secret.ErrDead) {
		return errAgentLags
	}
	return err
}

// paceAfter keeps the wait short where the cause ends by itself within a minute, or no server is asked.
func paceAfter(err error) timing.Pace {
	switch {
	case errors.Is(err, errAgentLags):
		return timing.AgentPace()
	case errors.Is(err, secret.ErrNoAnswer):
		return timing.NoAgentPace()
	}
	return timing.ConsulPace()
}

// knownBy is when a new token that the servers still deny counts as invalid.
func knownBy(rec *tokenRecord) time.Time {
	if rec.leased() {
		return rec.Term.Start.Add(leaseKnownWithin)
	}
	return rec.Term.Start.Add(fileKnownWithin)
}

// checkCurrent verifies the current token when there is reason to, and marks it
// dead after two denials in a row. It keeps asking about a dead one.
func (k *Keeper) checkCurrent(ctx context.Context) {
	current, checks := k.tokens.Current, &k.checks
	if current == nil || current.Dead {
		k.suspected.Store(false)
	} else if k.suspected.Load() && k.nextWake.Reached(checks.nextSuspicion) {
		k.suspected.Store(false)
		checks.wanted, checks.askIssuer, checks.nextSuspicion = true, true, time.Now().Add(suspectGap)
		if !checks.denied {
			checks.current.At = time.Time{}
		}
	}
	if k.CheckEvery > 0 && !checks.wanted && k.nextWake.Reached(k.checked.Add(k.CheckEvery)) {
		checks.wanted, checks.askIssuer = true, true
	}
	if current != nil && current.Dead {
		k.problems.Put(jobCurrentToken, problem.TokenDead, k.deadMessage())
	}
	if current == nil || !checks.wanted && !current.Dead || !k.nextWake.Due(checks.current.At) {
		return
	}

	err := k.confirm(ctx, current, current.Dead)
	switch {
	case err == nil:
		current.Dead, checks.wanted, checks.denied, checks.current = false, false, false, timing.Retry{}
		current.Unconfirmed, k.unvouched, k.checked = false, false, time.Now()
		k.problems.Clear(jobCurrentToken)
	case !errors.Is(err, secret.ErrDead) || current.Dead:
		checks.current.Failed(paceAfter(err))
		k.vouchWithoutConsul(ctx, current, err)
	case !checks.denied:
		checks.denied, checks.current = true, timing.Retry{At: time.Now().Add(denialGap)}
	default:
		current.Dead, checks.wanted, checks.current = true, false, timing.Retry{At: time.Now().Add(suspectGap)}
		k.mints.losses.Died(time.Since(current.Term.Start))
		k.problems.Put(jobCurrentToken, problem.TokenDead, k.deadMessage())
		k.Store.suspectRestore()
		k.record("dead", current.fingerprint(), secret.ErrDead.Error())
	}
}

func (k *Keeper) deadMessage() string {
	next := "supply a valid one in " + k.Source.name()
	if i := k.Source.issuer(); i != nil {
		next = "it is replaced as soon as " + i.Status().Name + " gives another; if this repeats, find what revokes it"
	}
	return fmt.Sprintf("the Consul servers no longer know the %s token %s; %s", k.Role(), k.tokens.Current.fingerprint(), next)
}

// checkPending makes the pending token current once the servers know it and the
// agent accepts it.
func (k *Keeper) checkPending(ctx context.Context) {
	pending := k.tokens.Pending
	if pending == nil || k.promoteUnverified() || !k.nextWake.Due(k.checks.pending.At) {
		return
	}
	err := k.confirm(ctx, pending, true)
	if err == nil {
		k.promote()
		return
	}
	k.checks.pending.Failed(paceAfter(err))
	k.checks.unasked = nil
	if ctx.Err() == nil && !errors.Is(err, secret.ErrDead) && !errors.Is(err, errAgentLags) {
		k.checks.unasked = err
	}
	if errors.Is(err, errAgentLags) && k.exchangePending() {
		return
	}
	now := time.Now()
	expired := lease.Passed(pending.expires(), now)
	if ctx.Err() != nil || now.Before(knownBy(pending)) && !expired {
		return
	}

	if errors.Is(err, errAgentLags) && !expired {
		k.problems.Put(jobNewToken, problem.TokenUnverified, fmt.Sprintf("the new %s token %s is not used: %v; an agent that saw it before it existed refuses it for 30 s, so wait",
			k.Role(), pending.fingerprint(), err))
		return
	}
	if !errors.Is(err, secret.ErrDead) {
		if expired {
			k.abandonPending("it expired before the Consul servers could be asked")
		}
		message := fmt.Sprintf("cannot confirm the new %s token with the Consul servers: %s",
			k.Role(), problem.Excerpt(pending.Token.Scrub(err.Error())))
		k.problems.Put(jobNewToken, problem.TokenUnverified, secret.Advise(message, err, reachConsul))
		return
	}
	next := supplyValid
	if k.Source.issuer() != nil {
		next = k.Source.issuer().Status().IfUnknown
		k.mints.losses.Add()
		k.abandonPending(secret.ErrDead.Error())
	}
	err = fmt.Errorf("%w %s from %s, so it is not used; %s", secret.ErrDead, pending.fingerprint(), pending.Source, next)
	k.problems.Put(jobNewToken, problem.TokenInvalid, err.Error())
	k.answer(false, err)
}

// exchangePending gives up a lease that the agent refuses while the current token is dead, since health
// is frozen meanwhile and the agent may well accept the next. It does so once: if the agent refuses
// that too, it is waiting for replication.
func (k *Keeper) exchangePending() bool {
	current, pending := k.tokens.Current, k.tokens.Pending
	if current == nil || !current.Dead || !pending.leased() || k.checks.exchanged || time.Since(pending.Term.Start) < agentKnowsWithin {
		return false
	}
	k.checks.exchanged = true
	k.abandonPending("the Consul agent does not accept it")
	return true
}

// setPending makes a new token the pending one, and forgets how the checks of the last one went.
func (k *Keeper) setPending(rec *tokenRecord) {
	k.tokens.Pending, k.checks.pending, k.checks.unasked = rec, timing.Retry{}, nil
}

// abandonPending gives up the pending token; a lease is left to be revoked.
func (k *Keeper) abandonPending(reason string) {
	if pending := k.tokens.Pending; pending != nil && pending.leased() {
		k.queueRevoke(pending, reason)
	} else {
		k.problems.Clear(jobNewToken)
	}
	k.tokens.Pending = nil
}

// promote makes the pending token current, and the current one retiring.
func (k *Keeper) promote() {
	old, next := k.tokens.Current, k.tokens.Pending
	// A file may go back to a token that is retiring.
	k.tokens.Retiring = slices.DeleteFunc(k.tokens.Retiring, func(rec *tokenRecord) bool { return rec.Token == next.Token })
	k.tokens.Current, k.tokens.Pending = next, nil
	action := "activate"
	if old != nil {
		action = "rotate"
		k.tokens.rotations++
		k.tokens.Retiring = append(k.tokens.Retiring, old)
		if !old.Dead {
			k.mints.losses = timing.Losses{}
		}
	}
	k.checks, k.checked, k.unvouched = checks{}, time.Now(), false
	k.sinkState.restart(old)
	k.problems.Clear(jobNewToken)
	k.problems.Clear(jobCurrentToken)
	k.record(action, next.fingerprint(), next.Reason)
	k.enforceBound()
	k.answer(true, nil)
}
