package tokens

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/tokens/secret"
)

var errStopped = errors.New("the rotation was interrupted by a reload or a shutdown; try again")

// Keeper holds the tokens of one role. Its methods are safe for concurrent use.
type Keeper struct {
	opts   Options
	vault  *Vault // nil unless the source is Vault
	leases *Vault // for renewing and revoking; nil if no role uses Vault

	wake          signal
	stopped       chan struct{}
	suspected     atomic.Bool
	sourceChanged atomic.Bool

	mu       sync.Mutex
	state    State
	released map[secret.Fingerprint]time.Time
	requests []*rotation
	forced   []secret.Fingerprint

	// The rest belongs to Run.
	ring     ring
	alarm    alarm
	troubles troubles
	login    login // the Vault login as last seen
	waiting  []*rotation
	checks   checks
	mints    mints
	handover handover
	saves    retry
}

// rotation is one call of Rotate.
type rotation struct {
	abandoned <-chan struct{}
	revokeNow bool
	done      chan struct{} // closed once the results below are set
	changed   bool
	err       error
}

// NewKeeper returns a keeper that starts from what the store holds for its
// role. An earlier keeper of that role must have stopped.
func NewKeeper(opts Options) *Keeper {
	opts.Log = orQuiet(opts.Log).With("role", opts.Role)
	if opts.Store == nil {
		opts.Store = memoryStore()
	}
	k := &Keeper{
		opts: opts, vault: opts.Source.vault(), leases: cmp.Or(opts.Source.vault(), opts.Vault),
		wake: newSignal(), stopped: make(chan struct{}),
		released: map[secret.Fingerprint]time.Time{},
		ring:     opts.Store.ring(opts.Role),
		troubles: troubles{log: opts.Log},
	}
	r := &k.ring
	if r.Pending != nil && (r.Pending.Source != opts.Source.name() || !r.Pending.leased()) {
		k.abandonPending("the source changed before it was used")
	}
	if r.Current != nil && tokenless(opts.Source) {
		r.Retiring, r.Current = append(r.Retiring, r.Current), nil
	}
	k.checks.wanted = r.Current != nil // it may have died while nobody looked
	k.sourceChanged.Store(true)
	k.state = k.snapshot()
	return k
}

// Run does the keeper's work until ctx ends, and revokes nothing on the way
// out. Call it once. A Vault source also needs Vault.Run.
func (k *Keeper) Run(ctx context.Context) {
	defer close(k.stopped)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	watcher.Go(func() {
		k.opts.Source.watch(ctx, func() {
			k.sourceChanged.Store(true)
			k.wake.send()
		})
	})
	for {
		k.step(ctx)
		if !k.alarm.sleep(ctx, k.wake) {
			k.awaitCommand()
			k.save()
			return
		}
	}
}

// step does whatever is due. Renewal comes before minting because it may make
// that needless, and revocation does so that two tokens are alive, not three.
func (k *Keeper) step(ctx context.Context) {
	k.takeRequests()
	k.followLogin()
	k.followReleases()
	for _, job := range []func(context.Context){k.checkCurrent, k.renewLeases, k.retire, k.obtain, k.checkPending, k.handOver} {
		if ctx.Err() != nil {
			return
		}
		job(ctx)
		k.watchExpiry()
		k.commit()
	}
}

// commit records the tokens and only then shows them.
func (k *Keeper) commit() {
	k.save()
	next := k.snapshot()
	k.mu.Lock()
	changed := !reflect.DeepEqual(next, k.state)
	k.state = next
	maps.DeleteFunc(k.released, func(fp secret.Fingerprint, _ time.Time) bool { return !k.isRetiring(fp) })
	k.mu.Unlock()
	if changed && k.opts.Changed != nil {
		k.opts.Changed()
	}
}

func (k *Keeper) save() {
	err := k.opts.Store.saveRing(k.opts.Role, &k.ring)
	if err == nil {
		k.saves = retry{}
		k.troubles.clear("save")
		return
	}
	k.troubles.set("save", codeState, fmt.Sprintf("cannot %v; free some space or fix the permissions, or a restart will forget the newest leases", err))
	if k.alarm.reached(k.saves.at) {
		k.saves.failed(localPace())
		k.alarm.reached(k.saves.at)
	}
}

func (k *Keeper) snapshot() State {
	s := State{
		Ready: tokenless(k.opts.Source), Source: k.opts.Source.name(), Rotations: k.ring.rotations,
		Full: len(k.ring.Retiring) >= maxRetiring, Revoking: len(k.ring.Unwanted), CutOff: slices.Clone(k.ring.CutOff),
		Problems: k.troubles.appendTo(slices.Clone(k.vault.view().problems)),
	}
	if c := k.ring.Current; c != nil {
		s.Ready, s.Current, s.Dead, s.Expires = !c.Dead, c.Token.Token, c.Dead, c.expires()
		s.Rotates = k.forecast()
	}
	for _, h := range k.ring.Retiring {
		s.Retiring = append(s.Retiring, Retiring{
			Token: h.Token.Token, Source: h.Source, Leased: h.leased(), Dead: h.gone(time.Now()), Expires: h.expires(), NoOverlap: h.NoOverlap,
		})
	}
	return s
}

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
	k.wake.send()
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
	k.wake.send()
}

// Suspect asks for the current token to be verified, and replaced if it is
// dead. It does not block, and causes at most one check a second.
func (k *Keeper) Suspect() {
	if !k.suspected.Swap(true) {
		k.wake.send()
	}
}

// Rotate mints a token, or reads the file again, and returns once the new token
// is current. A source that still holds the current token gives false and no
// error. With revokeNow, the tokens that are retiring by then get no overlap;
// they are still kept until released. If ctx ends first, a token that has
// already been obtained goes on to become current.
func (k *Keeper) Rotate(ctx context.Context, revokeNow bool) (changed bool, err error) {
	r := &rotation{abandoned: ctx.Done(), revokeNow: revokeNow, done: make(chan struct{})}
	k.mu.Lock()
	k.requests = append(k.requests, r)
	k.mu.Unlock()
	k.wake.send()
	select {
	case <-r.done:
		return r.changed, r.err
	case <-k.stopped:
		return false, errStopped
	case <-ctx.Done():
		if problems := k.State().Problems; len(problems) > 0 {
			return false, fmt.Errorf("no new token yet: %w (%s)", ctx.Err(), problems[0].Message)
		}
		return false, fmt.Errorf("no new token yet: %w", ctx.Err())
	}
}

func (k *Keeper) takeRequests() {
	k.mu.Lock()
	fresh := k.requests
	k.requests = nil
	k.mu.Unlock()
	if len(fresh) > 0 {
		k.sourceChanged.Store(true)
		k.mints.retry, k.checks.pending = retry{}, retry{}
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
		for _, h := range k.ring.Retiring {
			h.NoOverlap = true
		}
		k.alarm.again()
	}
	k.commit()
	for _, r := range k.waiting {
		r.changed, r.err = changed, err
		close(r.done)
	}
	k.waiting = nil
}

func (k *Keeper) record(action string, token secret.Fingerprint, reason string) {
	k.opts.Log.Info("token event", "action", action, "token", string(token), "reason", reason)
	if k.opts.Record != nil {
		k.opts.Record(Event{Action: action, Role: k.opts.Role, Reason: reason, Token: token})
	}
}
