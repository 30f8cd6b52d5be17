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
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// The keys of Keeper.problems. Each job has at most one problem at a time.
const (
	jobRead         = "read"
	jobMint         = "mint"
	jobLostMint     = "lost mint"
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
	Options
	issuers []issuer // the source's, if any, and then those of earlier sources

	wake wait.Signal
	// notify asks for a step. It does not block.
	notify func()
	// runCommand is a field because no process can run on a test's clock.
	runCommand func(ctx context.Context, command string, limit time.Duration, secrets []secret.Token) error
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
	problems  problem.OfJobs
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
	opts.Log = orQuiet(opts.Log).With("role", opts.Role)
	issuers := []issuer{opts.Source.issuer(), opts.Vault.issuer(), opts.Consul.issuer()}
	k := &Keeper{
		Options: opts, issuers: slices.DeleteFunc(issuers, func(i issuer) bool { return i == nil }),
		wake: wait.NewSignal(), stopped: make(chan struct{}), released: map[secret.Fingerprint]time.Time{},
		mints: mints{pace: timing.IssuerPace()}, runCommand: runCommand,
	}
	k.notify, k.tokens = k.wake.Notify, k.Store.role(k.Role())
	for _, rec := range k.tokens.all() {
		rec.rebase(time.Now())
	}
	if pending := k.tokens.Pending; pending != nil && (pending.Source != k.Source.name() || !pending.leased()) {
		k.abandonPending("the source changed before it was used")
	}
	if tokenless(k.Source) {
		k.retireCurrent()
	}
	k.checks.wanted, k.checks.askIssuer = k.tokens.Current != nil, true // it may have died while nobody looked
	k.mints.call = k.Store.mintOf(k.Role())
	k.sourceChanged.Store(true)
	k.state = k.snapshot()
	return k
}

// Run does the keeper's work until ctx ends, and revokes nothing when it stops.
// A mint that is under way is left to the role's next keeper, or to Store.Close.
// Call it once.
func (k *Keeper) Run(ctx context.Context) {
	defer k.finish()
	var watcher sync.WaitGroup
	defer watcher.Wait()
	watcher.Go(func() {
		k.Source.watch(ctx, func() {
			k.sourceChanged.Store(true)
			k.notify()
		})
	})
	for {
		k.step(ctx)
		if !k.nextWake.Sleep(ctx, k.wake) {
			return
		}
	}
}

// finish follows the last step.
func (k *Keeper) finish() {
	k.awaitCommand()
	k.followReleases() // the next keeper carries out a late Force
	k.save()
	close(k.stopped)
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
	for i, job := range jobs {
		if ctx.Err() != nil {
			return
		}
		job(ctx)
		// The next job may wait for a server, so what this one has done is shown first.
		if k.nextWake.TakeBusy() || i == len(jobs)-1 {
			k.reportExpiry()
			k.followEndedLease()
			k.commit()
		}
	}
}

// commit saves the tokens, and only then updates State.
func (k *Keeper) commit() {
	k.save()
	next := k.snapshot()
	k.mu.Lock()
	changed := !reflect.DeepEqual(&next, &k.state)
	k.state = next
	maps.DeleteFunc(k.released, func(fp secret.Fingerprint, _ time.Time) bool { return !k.isRetiring(fp) })
	k.mu.Unlock()
	if changed && k.Changed != nil {
		k.Changed()
	}
}

func (k *Keeper) save() {
	err := k.Store.saveRole(k.Role(), &k.tokens)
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
		Ready: tokenless(k.Source), Source: k.Source.name(), Rotations: k.tokens.rotations,
		Full: len(k.tokens.Retiring) >= maxRetiring, CutOff: slices.Clone(k.tokens.CutOff),
		FitToStart: k.fitToStart(),
	}
	if i := k.Source.issuer(); i != nil {
		s.Problems = slices.Clone(i.Status().Problems)
	}
	s.Problems = k.problems.AppendTo(s.Problems, k.Role())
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
			overlapEndsBy: k.overlapEndsBy(rec),
		})
	}
	return s
}

// record logs an event and adds it to the history.
func (k *Keeper) record(action string, token secret.Fingerprint, reason string) {
	k.Log.Info("token event", "action", action, "token", string(token), "reason", reason)
	if k.Record != nil {
		k.Record(Event{Action: action, Role: k.Role(), Reason: reason, Token: token})
	}
}
