package tokens

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/problems"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// The keys of Keeper.problems. Each job has at most one problem at a time.
const (
	jobRead         = "read"
	jobMint         = "mint"
	jobNewToken     = "new token"
	jobCurrentToken = "current token"
	jobExpiry       = "expiry"
	jobRenew        = "renew"
	jobRevoke       = "revoke"
	jobCutOff       = "cut off"
	jobSink         = "sink"
	jobCommand      = "command"
	jobSave         = "save"
)

// Keeper holds the tokens of one role. Its methods are safe for concurrent use.
type Keeper struct {
	keeperConfig

	wake wait.Signal
	// notify asks for a step. It does not block.
	notify func()
	// unwanted has the current token retire, and no other obtained.
	unwanted      atomic.Bool
	stopped       chan struct{}
	suspected     atomic.Bool
	sourceChanged atomic.Bool
	sinksDoubted  atomic.Bool

	mu                sync.Mutex
	state             State
	released          map[secret.Fingerprint]time.Time
	requests          []*rotation
	forced, noOverlap []secret.Fingerprint // from Force and SkipOverlap, until the next step

	// The rest belongs to Run.
	tokens    roleTokens
	nextWake  timing.NextWake
	problems  problems.Set
	parent    lease.Parent // the login of the source's issuer, as last seen
	waiting   []*rotation
	checks    checks
	checked   time.Time // when the current token was last asked about
	mints     mints
	sinkState sinkState
	saves     timing.Retry
	// unvouched has the current lease replaced at once, since Consul cannot be asked whether it lives.
	unvouched bool
}

// NewKeeper returns a keeper that starts from what the store holds for its
// role. An earlier keeper of that role must have stopped.
func NewKeeper(opts Options) *Keeper {
	k := &Keeper{
		keeperConfig: opts.keeperConfig(), wake: wait.NewSignal(), stopped: make(chan struct{}),
		released: map[secret.Fingerprint]time.Time{},
	}
	k.notify, k.tokens = k.wake.Notify, k.store.role(k.role)
	for _, rec := range k.tokens.all() {
		rec.rebase(time.Now())
	}
	if pending := k.tokens.Pending; pending != nil && (pending.Source != k.source.name() || !pending.leased()) {
		k.abandonPending("the source changed before it was used")
	}
	if tokenless(k.source) {
		k.retireCurrent()
	}
	k.checks.wanted, k.checks.askIssuer = k.tokens.Current != nil, true // it may have died while nobody looked
	k.mints.call = k.store.mintOf(k.role)
	k.sourceChanged.Store(true)
	k.state = k.snapshot()
	return k
}

// Run does the keeper's work until ctx ends, and revokes nothing when it stops.
// A mint that is under way is left to the role's next keeper, or to Store.AwaitAnswers.
// Call it once.
func (k *Keeper) Run(ctx context.Context) {
	defer close(k.stopped)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	watcher.Go(func() {
		k.source.watch(ctx, func() {
			k.sourceChanged.Store(true)
			k.notify()
		})
	})
	for {
		k.step(ctx)
		if !k.nextWake.Sleep(ctx, k.wake) {
			k.awaitCommand()
			k.followReleases() // the next keeper carries out a late Force
			k.save()
			return
		}
	}
}

// step does whatever is due. Renewal comes before minting because it may make
// minting needless. Revocation comes before minting so that at most two tokens
// are alive.
func (k *Keeper) step(ctx context.Context) {
	k.takeRequests()
	k.followMint(ctx)
	k.followDemand()
	k.followLogins()
	k.followReleases()
	jobs := []func(context.Context){
		k.checkCurrent, k.confirmTerms, k.renewLeases, k.retire, k.obtain, k.checkPending, k.announce,
	}
	for _, job := range jobs {
		if ctx.Err() != nil {
			return
		}
		job(ctx)
		k.reportExpiry()
		k.followEndedLease()
		k.commit()
	}
}

// commit saves the tokens, and only then updates State.
func (k *Keeper) commit() {
	k.save()
	next := k.snapshot()
	k.mu.Lock()
	changed := !reflect.DeepEqual(next, k.state)
	k.state = next
	maps.DeleteFunc(k.released, func(fp secret.Fingerprint, _ time.Time) bool { return !k.isRetiring(fp) })
	k.mu.Unlock()
	if changed && k.onChanged != nil {
		k.onChanged()
	}
}

func (k *Keeper) save() {
	err := k.store.saveRole(k.role, &k.tokens)
	if err == nil {
		k.saves = timing.Retry{}
		k.problems.Clear(jobSave)
		return
	}
	k.problems.Put(jobSave, problem.State, fmt.Sprintf("cannot %v; free some space or fix the permissions, or a restart will forget the newest leases", err))
	if k.nextWake.Reached(k.saves.At) {
		k.saves.Failed(timing.LocalPace())
		k.nextWake.Reached(k.saves.At) // asks for a step at the new time
	}
}

func (k *Keeper) snapshot() State {
	s := State{
		Ready: tokenless(k.source), Source: k.source.name(), Rotations: k.tokens.rotations,
		Full: len(k.tokens.Retiring) >= maxRetiring, CutOff: slices.Clone(k.tokens.CutOff),
		FitToStart: k.fitToStart(),
	}
	if i := k.source.issuer(); i != nil {
		s.Problems = slices.Clone(i.Status().Problems)
	}
	shared := len(s.Problems)
	s.Problems = k.problems.AppendTo(s.Problems)
	for i := shared; i < len(s.Problems); i++ {
		s.Problems[i].Role = k.role
	}
	if current := k.tokens.Current; current != nil {
		s.Ready, s.Current, s.Dead, s.Expires = !current.Dead, current.Token.Token, current.Dead, current.expires()
		s.CurrentSource, s.Leased = current.Source, current.leased() && k.issuerOf(current) != nil
	}
	if schedule, ok := k.schedule(); ok {
		s.Rotates = schedule.Forecast()
	}
	for _, rec := range k.tokens.Unwanted {
		s.Revoking = append(s.Revoking, rec.fingerprint())
	}
	for _, rec := range k.tokens.Retiring {
		s.Retiring = append(s.Retiring, Retiring{
			Token: rec.Token.Token, Source: rec.Source, Leased: rec.leased(), Dead: rec.gone(time.Now()), Expires: rec.expires(), NoOverlap: rec.NoOverlap,
			NoIssuer: rec.leased() && k.issuerOf(rec) == nil, Expired: !rec.Dead && rec.gone(time.Now()),
		})
	}
	return s
}

// record logs an event and adds it to the history.
func (k *Keeper) record(action string, token secret.Fingerprint, reason string) {
	k.log.Info("token event", "action", action, "token", string(token), "reason", reason)
	if k.onEvent != nil {
		k.onEvent(Event{Action: action, Role: k.role, Reason: reason, Token: token})
	}
}
