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

// checks paces the questions to the Consul servers.
type checks struct {
	current, pending retry
	wanted           bool // the current token awaits a verdict
	denied           bool // the last answer about it was ErrDead
	nextSuspicion    time.Time
}

func verify(ctx context.Context, v Verifier, token secret.Token) error {
	ctx, cancel := context.WithTimeout(ctx, verifyTimeout)
	defer cancel()
	return v.Verify(ctx, token)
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

	switch err := verify(ctx, k.opts.Verifier, c.Token.Token); {
	case err == nil:
		c.Dead, checks.wanted, checks.denied, checks.current = false, false, false, retry{}
		k.troubles.clear("current token")
	case !errors.Is(err, ErrDead) || c.Dead:
		checks.current.failed(consulPace())
	case !checks.denied:
		checks.denied, checks.current = true, retry{at: time.Now().Add(secondOpinion)}
	default:
		c.Dead, checks.wanted, checks.current = true, false, retry{at: time.Now().Add(suspectGap)}
		if k.mints.losses++; time.Since(c.Term.Start) > diedYoung {
			k.mints.losses = 0
		}
		k.troubles.set("current token", codeDead, k.deadMessage())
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

// checkPending makes the pending token current once the servers know it.
func (k *Keeper) checkPending(ctx context.Context) {
	p := k.ring.Pending
	if p == nil || !k.alarm.due(k.checks.pending.at) {
		return
	}
	err := verify(ctx, k.opts.Verifier, p.Token.Token)
	if err == nil {
		k.promote()
		return
	}
	k.checks.pending.failed(consulPace())
	now := time.Now()
	expired := passed(p.expires(), now)
	if ctx.Err() != nil || now.Before(settles(p)) && !expired {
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
	next := "supply a valid token for this cluster"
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
