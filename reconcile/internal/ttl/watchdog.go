// Package ttl fails a TTL check when its true time is up. A move restarts the
// agent's timer, so repeated moves would keep a dead application passing.
//
// Each move leaves a deadline in the intent log. It ends with the first heartbeat or
// registration after the move, since from then on the agent's timer is right.
package ttl

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/reconcile/internal/queue"
	"regkeep/reconcile/internal/scope"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// margin keeps the watchdog behind Consul's own timer, so that it never
	// fails a check that Consul would have let pass.
	margin = 250 * time.Millisecond
	// moveWithin stands for the end of a move until that is known.
	moveWithin = time.Minute
	retryEvery = time.Second
)

// ExpiredOutput begins the output of a TTL check that has lapsed, whether the agent or the watchdog failed it.
const ExpiredOutput = "TTL expired"

// Options are the parts of a Watchdog.
type Options struct {
	Consul *consul.Client
	Mirror *datadir.Mirror
	Log    *intent.Log
	Logger hclog.Logger
	// Failed is called after a check has been failed. It must not block.
	Failed func()
}

// Watchdog has a goroutine of its own, and is safe for concurrent use.
type Watchdog struct {
	Options
	policy atomic.Pointer[scope.Policy]
	wake   wait.Signal
	stop   func()

	timers queue.Timers // by check; only the goroutine uses them
	mu     sync.Mutex
	put    []registry.Key // the deadlines that were written since the last round
}

// Start starts a watchdog.
func Start(o Options) *Watchdog {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	w := &Watchdog{Options: o, wake: wait.NewSignal(), stop: func() { cancel(); running.Wait() }}
	w.policy.Store(&scope.Policy{})
	w.put = slices.Collect(maps.Keys(o.Log.Deadlines.All()))
	running.Go(func() {
		for ctx.Err() == nil {
			var due <-chan time.Time
			if next := w.round(ctx, time.Now()); !next.IsZero() {
				due = time.After(max(time.Until(next), margin))
			}
			select {
			case <-ctx.Done():
			case <-due:
			case <-w.wake:
			}
		}
	})
	return w
}

// Stop ends the goroutine.
func (w *Watchdog) Stop() { w.stop() }

// Look gives the tokens to fail checks with, and has the deadlines looked at.
func (w *Watchdog) Look(policy scope.Policy) {
	w.policy.Store(&policy)
	w.wake.Notify()
}

// BeforeMove notes the true state of a unit's timers, for the log to hold before the
// move is made.
func (w *Watchdog) BeforeMove(u *registry.Unit) {
	for _, check := range Checks(u) {
		// The agent starts the timer at each registration, but ours do not count.
		since := check.Written
		if old, ok := w.Log.Deadlines.Get(check.Key); ok && !check.Written.After(old.Moved) {
			since = old.Since
		}
		w.record(check.Key, intent.Deadline{
			Since: task.Later(since, w.Mirror.Heartbeat(check).At), TTL: check.TTL, Moved: time.Now().Add(moveWithin),
		})
	}
}

// AfterMove notes the end of the move, unless that is done. If the owner wrote
// meanwhile, the TTL counts from now.
func (w *Watchdog) AfterMove(u *registry.Unit, ownerWrote bool) {
	now := time.Now()
	end := now
	if u.Head.Mesh || u.Sidecar != nil {
		end = now.Add(time.Second) // the agent repeats a proxy's registration a moment later
	}
	for _, check := range Checks(u) {
		d, ok := w.Log.Deadlines.Get(check.Key)
		if !ok || !d.Moved.After(end) {
			continue
		}
		d.Moved = end
		if ownerWrote {
			d.Since = now
		}
		w.record(check.Key, d)
	}
}

func (w *Watchdog) record(check registry.Key, d intent.Deadline) {
	w.Log.Deadlines.Put(check, d)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.put = append(w.put, check)
}

// takeDue returns the deadlines that have come. Its cost does not grow with the others.
func (w *Watchdog) takeDue(now time.Time) map[registry.Key]intent.Deadline {
	w.mu.Lock()
	put := w.put
	w.put = nil
	w.mu.Unlock()
	due := map[registry.Key]intent.Deadline{}
	for _, key := range append(put, w.timers.TakeDue(now)...) {
		d, ok := w.Log.Deadlines.Get(key)
		switch at := d.Since.Add(d.TTL + margin); {
		case !ok:
		case now.Before(at):
			w.timers.Set(key, at)
		default:
			due[key] = d
		}
	}
	return due
}

// Checks lists a unit's TTL checks.
func Checks(u *registry.Unit) (checks []*registry.Entry) {
	for _, e := range u.Entries() {
		if e.TTL > 0 {
			checks = append(checks, e)
		}
	}
	return checks
}

// round deals with the deadlines that are due, and returns when the next is.
func (w *Watchdog) round(ctx context.Context, now time.Time) time.Time {
	due := w.takeDue(now)
	if len(due) == 0 {
		return w.timers.Next()
	}
	contents, err := w.Mirror.ReadSome(datadir.Selection{Entries: slices.Collect(maps.Keys(due))})
	failing := failingChecks{}
	for key, d := range due {
		again := now.Add(retryEvery)
		if err == nil {
			again = w.settle(ctx, contents.Entries[key], d, failing)
		}
		if again.IsZero() {
			// A move may have renewed the deadline since it was read.
			w.Log.Deadlines.ExpireIf(key, func(current intent.Deadline) bool { return current == d })
		}
		w.timers.Set(key, again)
	}
	return w.timers.Next()
}

// failingChecks has the checks that are not passing, as far as each token can see them.
type failingChecks map[secret.Token]map[string]consul.Status

// settle handles one deadline that is due. It returns when to look again, or zero if
// the deadline has ended. failing is read when first needed, once a round.
func (w *Watchdog) settle(ctx context.Context, check *registry.Entry, d intent.Deadline, failing failingChecks) time.Time {
	if check == nil || check.Written.After(d.Moved) || time.Now().After(d.Moved.Add(d.TTL+margin)) {
		return time.Time{}
	}
	beat := w.Mirror.Heartbeat(check).At
	if beat.After(d.Moved) {
		return time.Time{}
	}
	if due := beat.Add(d.TTL + margin); time.Now().Before(due) {
		return due
	}
	token := w.policy.Load().Successor(check.Token)
	if token == nil {
		token = &check.Token // ours, since we moved it; the agent may still take it
	}
	if failing[*token] == nil {
		listed, err := w.Consul.NotPassing(ctx, *token)
		if err != nil {
			return time.Now().Add(retryEvery)
		}
		failing[*token] = listed
	}
	if failing[*token][check.ID].Status == registry.Critical {
		return time.Time{}
	}
	if err := w.Consul.FailTTL(ctx, *token, check.ID, ExpiredOutput); err != nil {
		w.Logger.Debug("could not fail an expired TTL check", "id", check.ID, "error", err)
		return time.Now().Add(retryEvery)
	}
	w.Log.Append(intent.Event{
		Action: string(task.ExpireTTL), Kind: string(check.Kind), ID: check.ID, Reason: "no heartbeat within its TTL, whose timer a move had restarted",
	})
	w.Failed()
	return time.Time{}
}
