package tokens

import (
	"fmt"
	"slices"
	"time"

	"regkeep/tokens/secret"
)

// followReleases takes up the calls of SetInUse and Force.
func (k *Keeper) followReleases() {
	k.mu.Lock()
	forced := k.forced
	k.forced = nil
	k.mu.Unlock()
	r := &k.ring
	for _, h := range r.Retiring {
		h.Forced = h.Forced || slices.Contains(forced, h.fingerprint())
		if _, released := k.releasedAt(h.fingerprint()); released != h.released {
			h.released, h.WasReleased = released, released
		}
	}
	r.CutOff = slices.DeleteFunc(r.CutOff, func(fp secret.Fingerprint) bool {
		_, released := k.releasedAt(fp)
		return released
	})
	k.reportCutOff()
}

func (k *Keeper) reportCutOff() {
	if len(k.ring.CutOff) == 0 {
		k.troubles.clear("cut off")
		return
	}
	k.troubles.set("cut off", codeCutOff, fmt.Sprintf("entries are still on the %s token %s, which was given up for -force or because more than %d tokens were retiring; "+
		"their health freezes, so register them again with a live token, or let regkeep move them", k.opts.Role, k.ring.CutOff[0], maxRetiring))
}

// giveUp condemns a retiring token, and reports a lease that is still in use.
// The caller takes it off the list.
func (k *Keeper) giveUp(h *held, reason string) {
	k.condemn(h, reason)
	if _, released := k.releasedAt(h.fingerprint()); released || !h.leased() || h.gone(time.Now()) {
		return
	}
	r := &k.ring
	r.CutOff = append(r.CutOff, h.fingerprint())
	r.CutOff = r.CutOff[max(len(r.CutOff)-maxCutOff, 0):]
	k.reportCutOff()
}

// enforceBound gives up the retiring tokens that will be missed least.
func (k *Keeper) enforceBound() {
	k.followReleases()
	for r := &k.ring; len(r.Retiring) > maxRetiring; {
		i := k.leastMissed()
		k.giveUp(r.Retiring[i], "too many tokens are retiring")
		r.Retiring = slices.Delete(r.Retiring, i, i+1)
	}
}

// leastMissed picks a dead token, else one that is only waiting out its overlap,
// else one that has no lease to lose, else the oldest. Of the living it spares
// the newest, and the one that the sink's reader was last told about.
func (k *Keeper) leastMissed() int {
	r := &k.ring
	if i := slices.IndexFunc(r.Retiring, func(h *held) bool { return h.gone(time.Now()) }); i >= 0 {
		return i
	}
	for _, fits := range []func(*held) bool{
		func(h *held) bool { return h.WasReleased },
		func(h *held) bool { return !h.leased() },
		func(*held) bool { return true },
	} {
		for i, h := range r.Retiring[:len(r.Retiring)-1] {
			if fits(h) && h.fingerprint() != r.Announced {
				return i
			}
		}
	}
	return 0
}
