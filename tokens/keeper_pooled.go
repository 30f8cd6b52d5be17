package tokens

import (
	"context"
	"time"

	"regkeep/tokens/internal/timing"
)

// newPooledKeeper returns a keeper that is not Run. It calls notify when it needs stepOnce, as it does at first.
func newPooledKeeper(opts Options, pace *sharedMintPace, notify func()) *Keeper {
	k := NewKeeper(opts)
	k.notify, k.mints.shared = notify, pace
	k.mints.pace = timing.SlowPace() // hundreds of services may have no role in Vault
	// After a start, asking about them all would delay their renewals. A dead one is
	// found when its entries drift.
	k.checks.wanted = false
	notify()
	return k
}

// wasWanted reports whether the last process had not begun to retire the role. Call it before the first step.
func (k *Keeper) wasWanted() bool {
	return k.tokens.Current != nil || k.tokens.Pending != nil || k.mints.call != nil
}

func (k *Keeper) setWanted(wanted bool) {
	if k.unwanted.Swap(!wanted) == wanted {
		k.notify()
	}
}

// stepOnce returns when the next step is due, and whether nothing is left of the role, also in the Store.
func (k *Keeper) stepOnce(ctx context.Context) (due time.Time, empty bool) {
	k.nextWake = timing.NextWake{}
	k.step(ctx)
	return k.nextWake.At, k.tokens.empty() && k.mints.call == nil && !k.saves.HasFailed()
}
