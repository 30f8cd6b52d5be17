package tokens

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/tokens/secret"
)

const (
	verifyTimeout = 5 * time.Second
	// suspectGap is the least time between two checks that Suspect causes.
	suspectGap = time.Second
	// secondOpinion separates the two denials that make a current token dead:
	// one alone may come from a follower that lags.
	secondOpinion = 150 * time.Millisecond
	// A new token may be unknown for this long before it counts as invalid.
	// Vault's has only just been made; a file's is usually older.
	leaseSettles = 10 * time.Second
	fileSettles  = time.Second
)

const supplyValid = "supply a valid token for this cluster: its SecretID, not its AccessorID or a Vault or Nomad token"

// checks paces the questions to the Consul servers.
type checks struct {
	current, pending retry
	wanted           bool // the current token awaits a verdict
	denied           bool // the last answer about it was ErrDead
	askedAtExpiry    bool
	nextSuspicion    time.Time
}

func verify(ctx context.Context, v Verifier, token secret.Token) error {
	ctx, cancel := context.WithTimeout(ctx, verifyTimeout)
	defer cancel()
	return v.Verify(ctx, token)
}

// errAgentLags is no verdict: an old agent remembers for 30 s that it was shown
// a token before the token existed.
var errAgentLags = errors.New("the Consul servers know the token, but the local agent does not accept it yet")

// confirm asks the servers about a token, and notes its lifetime. With atAgent it
// then asks the local agent too.
func (k *Keeper) confirm(ctx context.Context, h *held, atAgent bool) error {
	consul := k.opts.Inspector
	if consul == nil {
		return verify(ctx, k.opts.Verifier, h.Token.Token)
	}
	ctx, cancel := context.WithTimeout(ctx, verifyTimeout)
	defer cancel()
	life, err := consul.Lifetime(ctx, h.Token.Token)
	if err != nil {
		return err
	}
	if !life.Expires.IsZero() {
		h.Life = life
	}
	if !atAgent {
		return nil
	}
	err = consul.Accepts(ctx, h.Token.Token)
	if errors.Is(err, ErrDead) {
		return errAgentLags
	}
	return err
}

// paceAfter keeps the wait short where the cause ends by itself within a minute.
func paceAfter(err error) pace {
	if errors.Is(err, errAgentLags) {
		return pace{250 * time.Millisecond, 2 * time.Second}
	}
	return consulPace()
}

func settles(h *held) time.Time {
	if h.leased() {
		return h.Term.Start.Add(leaseSettles)
	}
	return h.Term.Start.Add(fileSettles)
}

func (k *Keeper) checkCurrent(ctx context.Context) {
	c, checks := k.ring.Current, &k.checks
	if c == nil || c.Dead {
		k.suspected.Store(false)
	} else if k.suspected.Load() && k.alarm.reached(checks.nextSuspicion) {
		k.suspected.Store(false)
		checks.wanted, checks.nextSuspicion = true, time.Now().Add(suspectGap)
		if !checks.denied {
			checks.current.at = time.Time{}
		}
	}
	if c != nil && c.Dead {
		k.troubles.set("current token", codeDead, k.deadMessage())
	}
	if c == nil || !checks.wanted && !c.Dead || !k.alarm.due(checks.current.at) {
		return
	}

	switch err := k.confirm(ctx, c, c.Dead); {
	case err == nil:
		c.Dead, checks.wanted, checks.denied, checks.current = false, false, false, retry{}
		k.troubles.clear("current token")
	case !errors.Is(err, ErrDead) || c.Dead:
		checks.current.failed(paceAfter(err))
	case !checks.denied:
		checks.denied, checks.current = true, retry{at: time.Now().Add(secondOpinion)}
	default:
		c.Dead, checks.wanted, checks.current = true, false, retry{at: time.Now().Add(suspectGap)}
		if k.mints.losses++; time.Since(c.Term.Start) > diedYoung {
			k.mints.losses = 0
		}
		k.troubles.set("current token", codeDead, k.deadMessage())
		k.opts.Store.suspectRestore()
		k.record("dead", c.fingerprint(), ErrDead.Error())
	}
}

func (k *Keeper) deadMessage() string {
	next := "supply a valid one in " + k.opts.Source.name()
	if k.vault != nil {
		next = "it is replaced as soon as Vault gives another; if this repeats, find what revokes it"
	}
	return fmt.Sprintf("the Consul servers no longer know the %s token %s; %s", k.opts.Role, k.ring.Current.fingerprint(), next)
}

// checkPending makes the pending token current once the servers know it and the
// agent accepts it.
func (k *Keeper) checkPending(ctx context.Context) {
	p := k.ring.Pending
	if p == nil || !k.alarm.due(k.checks.pending.at) {
		return
	}
	err := k.confirm(ctx, p, true)
	if err == nil {
		k.promote()
		return
	}
	k.checks.pending.failed(paceAfter(err))
	now := time.Now()
	expired := passed(p.expires(), now)
	if ctx.Err() != nil || now.Before(settles(p)) && !expired {
		return
	}

	if errors.Is(err, errAgentLags) && !expired {
		k.troubles.set("new token", codeUnverified, fmt.Sprintf("the new %s token %s is not used: %v; an agent that saw it before it existed refuses it for 30 s, so wait",
			k.opts.Role, p.fingerprint(), err))
		return
	}
	if !errors.Is(err, ErrDead) {
		if expired {
			k.abandonPending("it expired before the Consul servers could be asked")
		}
		k.troubles.set("new token", codeUnverified, fmt.Sprintf("cannot ask the Consul servers about the new %s token: %s; check that the agent is up and the cluster has a leader",
			k.opts.Role, oneLine(p.Token.Scrub(err.Error()))))
		return
	}
	next := supplyValid
	if p.leased() {
		next = "check that Vault's Consul secrets engine points at this cluster"
		k.mints.losses++
		k.abandonPending(ErrDead.Error())
	}
	err = fmt.Errorf("%w %s from %s, so it is not used; %s", ErrDead, p.fingerprint(), p.Source, next)
	k.troubles.set("new token", codeInvalid, err.Error())
	k.answer(false, err)
}

// abandonPending gives up the pending token; a lease is left to be revoked.
func (k *Keeper) abandonPending(reason string) {
	if p := k.ring.Pending; p != nil && p.leased() {
		k.condemn(p, reason)
	} else {
		k.troubles.clear("new token")
	}
	k.ring.Pending = nil
}

func (k *Keeper) promote() {
	r := &k.ring
	old, next := r.Current, r.Pending
	// A file may go back to a token that is retiring.
	r.Retiring = slices.DeleteFunc(r.Retiring, func(h *held) bool { return h.Token == next.Token })
	r.Current, r.Pending = next, nil
	action := "activate"
	if old != nil {
		action = "rotate"
		r.rotations++
		r.Retiring = append(r.Retiring, old)
		if !old.Dead {
			k.mints.losses = 0
		}
	}
	k.checks = checks{}
	k.handover.restart()
	k.troubles.clear("new token")
	k.troubles.clear("current token")
	k.record(action, next.fingerprint(), next.Reason)
	k.enforceBound()
	k.answer(true, nil)
}
