package tokens

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/tokens/internal/timing"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// This file has what other goroutines ask of a Keeper, and how Run takes it up.

// ErrStopped is returned by Rotate if the keeper stops first.
var ErrStopped = errors.New("the rotation was interrupted: the daemon is stopping, or the token has left its settings")

// rotation is one call of Rotate.
type rotation struct {
	asked             time.Time
	abandoned         <-chan struct{}
	revokeNow         bool
	done              chan struct{} // closed once the results below are set
	answered, changed bool
	err               error
}

// Role names the token.
func (k *Keeper) Role() string { return k.Options.Role }

// Wanted is false while a Pool lets the keeper's tokens retire.
func (k *Keeper) Wanted() bool { return !k.unwanted.Load() }

// State returns the present state. It never waits for I/O.
func (k *Keeper) State() State {
	k.mu.Lock()
	defer k.mu.Unlock()
	s := k.state
	s.Retiring, s.CutOff, s.Problems = slices.Clone(s.Retiring), slices.Clone(s.CutOff), slices.Clone(s.Problems)
	for i, r := range s.Retiring {
		_, s.Retiring[i].Released = k.released[r.Token.Fingerprint()]
	}
	return s
}

// TimeLeft is how long a retiring token would be kept if it were released now. It is zero for any other.
func (k *Keeper) TimeLeft(token secret.Token) time.Duration {
	for _, old := range k.State().Retiring {
		if old.Token == token && !old.Dead && !old.NoOverlap {
			return max(time.Until(wait.Earliest(time.Now().Add(k.Overlap), old.overlapEndsBy, old.Expires)), 0)
		}
	}
	return 0
}

// isRetiring counts a token that was cut off too. It needs mu.
func (k *Keeper) isRetiring(fp secret.Fingerprint) bool {
	return slices.Contains(k.state.CutOff, fp) ||
		slices.ContainsFunc(k.state.Retiring, func(r Retiring) bool { return r.Token.Fingerprint() == fp })
}

// SetInUse says whether anything still depends on a retiring token. Each
// starts in use, also after a restart. False starts its overlap and true
// cancels that. Repeating a call, or naming any other token, does nothing.
func (k *Keeper) SetInUse(fp secret.Fingerprint, inUse bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if _, released := k.released[fp]; released != inUse || !k.isRetiring(fp) {
		return
	}
	if inUse {
		delete(k.released, fp)
	} else {
		k.released[fp] = time.Now()
	}
	k.notify()
}

func (k *Keeper) releasedAt(fp secret.Fingerprint) (time.Time, bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	at, ok := k.released[fp]
	return at, ok
}

// Force has a retiring token revoked although it is in use. It waits only for a
// first run of the command that is under way. It does not block.
func (k *Keeper) Force(fp secret.Fingerprint) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.forced = append(k.forced, fp)
	k.notify()
}

// SkipOverlap has a retiring token revoked as soon as it is released. It does not block.
func (k *Keeper) SkipOverlap(fp secret.Fingerprint) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.noOverlap = append(k.noOverlap, fp)
	k.notify()
}

// Suspect asks for the current token to be verified, and replaced if it is
// dead. It does not block, and causes at most one check a second.
func (k *Keeper) Suspect() {
	if !k.suspected.Swap(true) {
		k.notify()
	}
}

// CheckSinks asks for the current token to be put back in each sink that has lost it. It does not block.
func (k *Keeper) CheckSinks() {
	k.sinksDoubted.Store(true)
	k.notify()
}

// Rotate mints a token, or reads the file again, and returns once the new token
// is current. A source that still holds the current token gives false and no
// error. With revokeNow, the tokens that are retiring by then get no overlap;
// they are still kept until released. If ctx ends first, a token that has
// already been obtained goes on to become current.
func (k *Keeper) Rotate(ctx context.Context, revokeNow bool) (changed bool, err error) {
	r := &rotation{asked: time.Now(), abandoned: ctx.Done(), revokeNow: revokeNow, done: make(chan struct{})}
	k.mu.Lock()
	k.requests = append(k.requests, r)
	k.mu.Unlock()
	k.notify()
	select {
	case <-r.done:
		return r.changed, r.err
	case <-k.stopped:
		if r.answered { // by its last step
			return r.changed, r.err
		}
		return false, ErrStopped
	case <-ctx.Done():
		if problems := k.State().Problems; len(problems) > 0 {
			return false, fmt.Errorf("no new token yet: %w (%s)", ctx.Err(), problems[0].Message)
		}
		return false, fmt.Errorf("no new token yet: %w", ctx.Err())
	}
}

// takeRequests moves new calls of Rotate to k.waiting, and drops abandoned ones.
func (k *Keeper) takeRequests() {
	k.mu.Lock()
	fresh := k.requests
	k.requests = nil
	k.mu.Unlock()
	if len(fresh) > 0 {
		k.sourceChanged.Store(true)
		k.mints.retry, k.checks.pending = timing.Retry{}, timing.Retry{}
	}
	k.waiting = slices.DeleteFunc(append(k.waiting, fresh...), func(r *rotation) bool {
		select {
		case <-r.abandoned:
			return true
		default:
			return false
		}
	})
}

// answer ends the calls of Rotate, after State has caught up.
func (k *Keeper) answer(changed bool, err error) {
	if err == nil && slices.ContainsFunc(k.waiting, func(r *rotation) bool { return r.revokeNow }) {
		for _, rec := range k.tokens.Retiring {
			rec.NoOverlap = true
		}
		k.nextWake.Now()
	}
	k.commit()
	for _, r := range k.waiting {
		r.answered, r.changed, r.err = true, changed, err
		close(r.done)
	}
	k.waiting = nil
}
