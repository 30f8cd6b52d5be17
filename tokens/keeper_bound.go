package tokens

import (
	"fmt"
	"slices"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// followReleases takes up the calls of SetInUse, Force and SkipOverlap.
func (k *Keeper) followReleases() {
	k.mu.Lock()
	forced, noOverlap := k.forced, k.noOverlap
	k.forced, k.noOverlap = nil, nil
	k.mu.Unlock()
	for _, rec := range k.tokens.Retiring {
		rec.Forced = rec.Forced || slices.Contains(forced, rec.fingerprint())
		rec.NoOverlap = rec.NoOverlap || slices.Contains(noOverlap, rec.fingerprint())
	}
	k.tokens.CutOff = slices.DeleteFunc(k.tokens.CutOff, func(fp secret.Fingerprint) bool {
		_, released := k.releasedAt(fp)
		return released
	})
	k.reportCutOff()
}

func (k *Keeper) reportCutOff() {
	if len(k.tokens.CutOff) == 0 {
		k.problems.Clear(jobCutOff)
		return
	}
	k.problems.Put(jobCutOff, problem.TokenCutOff, fmt.Sprintf("entries are still on the %s token %s, which was revoked with -force; "+
		"their health freezes, so register them again with a live token, or let regkeep move them", k.Role(), k.tokens.CutOff[0]))
}

// giveUp queues a retiring token for revocation, and reports a lease that is still
// in use. The caller removes the token from Retiring.
func (k *Keeper) giveUp(rec *tokenRecord, reason string) {
	k.queueRevoke(rec, reason)
	if _, released := k.releasedAt(rec.fingerprint()); released || !rec.leased() || rec.gone(time.Now()) {
		return
	}
	k.tokens.CutOff = append(k.tokens.CutOff, rec.fingerprint())
	k.tokens.CutOff = k.tokens.CutOff[max(len(k.tokens.CutOff)-maxCutOff, 0):]
	k.reportCutOff()
}

// enforceBound gives up the retiring tokens beyond maxRetiring, as far as that harms nothing.
// A lease that is in use runs to its end.
func (k *Keeper) enforceBound() {
	k.followReleases()
	for len(k.tokens.Retiring) > maxRetiring {
		i := k.leastNeeded()
		if i < 0 {
			return
		}
		k.queueRevoke(k.tokens.Retiring[i], "too many tokens are retiring")
		k.tokens.Retiring = slices.Delete(k.tokens.Retiring, i, i+1)
	}
}

// leastNeeded picks a dead token, else one that is only waiting out its overlap, else one that
// came and went while the agent was down, else one that has no lease and so is only forgotten.
// Unless they are dead, it picks neither the newest nor the one that was last announced.
// It returns -1 if all are needed.
func (k *Keeper) leastNeeded() int {
	if i := slices.IndexFunc(k.tokens.Retiring, func(rec *tokenRecord) bool { return rec.gone(time.Now()) }); i >= 0 {
		return i
	}
	if k.sinkState.running != nil {
		return -1 // the command may have read any of them from a sink
	}
	for _, fits := range []func(*tokenRecord) bool{
		func(rec *tokenRecord) bool { _, released := k.releasedAt(rec.fingerprint()); return released },
		func(rec *tokenRecord) bool { return rec.Unconfirmed },
		func(rec *tokenRecord) bool { return !rec.leased() },
	} {
		for i, rec := range k.tokens.Retiring[:len(k.tokens.Retiring)-1] {
			if fits(rec) && rec.fingerprint() != k.tokens.Announced {
				return i
			}
		}
	}
	return -1
}
