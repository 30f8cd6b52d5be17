// Package ttl fails a TTL check when its true time is up. A move restarts the
// agent's timer, so repeated moves would keep a dead application passing.
//
// Each move leaves a deadline in the intent log. It ends with the first heartbeat or
// registration after the move, since from then on the agent's timer is right.
//
// Heartbeats show only as files, and a missing file proves little. So a check is failed
// only if the clock has been steady and the agent up for a whole TTL, and a heartbeat of
// the watchdog's own does leave a file. In any doubt it is left to the agent's timer.
package ttl

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/internal/queue"
	"regkeep/reconcile/scope"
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

// Files is the agent's data directory, as datadir.Mirror shows it.
type Files interface {
	ReadSome(datadir.Selection) (datadir.Contents, error)
	Heartbeat(check *registry.Entry) registry.Heartbeat
	UnfinishedHeartbeat(check *registry.Entry) time.Time
}

// Options are the parts of a Watchdog.
type Options struct {
	intentlog.History
	Consul *consul.Client
	Files  Files
	Clock  Clock // nil for the system's
	// Recorded is called after something was added to the history. It must not block.
	Recorded func()
}

// Watchdog has a goroutine of its own, and is safe for concurrent use.
type Watchdog struct {
	Options
	policy atomic.Pointer[scope.Policy]
	wake   wait.Signal
	job    wait.Job[struct{}]

	timers queue.Timers // by check; only the goroutine uses them

	// mu is held while the time is read and a deadline is changed by it.
	mu        sync.Mutex
	put       []registry.Key // the deadlines that were written since the last round
	agentDown time.Time      // when the agent last gave no answer
}

// Start starts a watchdog.
func Start(o Options) *Watchdog {
	if o.Clock == nil {
		o.Clock = systemClock()
	}
	w := &Watchdog{Options: o, wake: wait.NewSignal()}
	w.policy.Store(&scope.Policy{})
	w.put = slices.Collect(maps.Keys(o.Log.Deadlines.All()))
	w.job.Keep(struct{}{}, func(ctx context.Context) {
		for ctx.Err() == nil {
			var due <-chan time.Time
			if pause, waits := w.look(ctx); waits {
				due = time.After(max(pause, margin))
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
func (w *Watchdog) Stop() { w.job.Stop() }

// Look gives the tokens to fail checks with, and has the deadlines looked at.
func (w *Watchdog) Look(policy scope.Policy) {
	w.policy.Store(&policy)
	w.wake.Notify()
}

// AgentDown notes that the agent gave no answer, and so may have taken no heartbeat.
func (w *Watchdog) AgentDown() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.agentDown = w.now()
}

// lastHeartbeat counts one whose record the agent could not finish.
func (w *Watchdog) lastHeartbeat(check *registry.Entry, now time.Time) time.Time {
	return wait.Latest(notFuture(w.Files.Heartbeat(check).At, now), notFuture(w.Files.UnfinishedHeartbeat(check), now))
}

// lastSign returns the latest time, from since on, at which a check's owner was or may have been heard.
func (w *Watchdog) lastSign(check *registry.Entry, since, now time.Time) time.Time {
	mark, _ := w.Log.Clock.Get(intent.WallClock)
	return slices.MaxFunc([]time.Time{since, w.lastHeartbeat(check, now), mark.Stepped, w.agentDown}, time.Time.Compare)
}

// stands reports whether the agent's timer still runs from the last move.
func (w *Watchdog) stands(check *registry.Entry, d intent.Deadline, now time.Time) bool {
	restarted := wait.Latest(notFuture(check.Written, now), w.lastHeartbeat(check, now))
	return !restarted.After(d.Moved) && !now.After(d.Moved.Add(d.TTL+margin))
}

// BeforeMove notes the true state of a unit's timers, for the log to hold before the
// move is made.
func (w *Watchdog) BeforeMove(u *registry.Unit) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := w.now()
	for _, check := range Checks(u) {
		// The agent starts the timer at each registration, but ours do not count.
		since := w.lastSign(check, notFuture(check.Written, now), now)
		old, recorded := w.Log.Deadlines.Get(check.Key)
		switch {
		case recorded && !old.Unrecorded && w.stands(check, old, now):
			since = w.lastSign(check, old.Since, now)
		case recorded && old.Unrecorded, now.After(since.Add(check.TTL)):
			// Either the check has lapsed, or the agent has had heartbeats that left no record.
			since = now
		}
		w.record(check.Key, intent.Deadline{Since: since, TTL: check.TTL, Moved: now.Add(moveWithin)})
	}
}

// AfterMove notes the end of the move, unless that is done. If the owner wrote
// meanwhile, the TTL counts from now. err is the move's.
func (w *Watchdog) AfterMove(u *registry.Unit, ownerWrote bool, err error) {
	if errors.Is(err, consul.ErrNotStored) {
		w.markUnrecorded(Checks(u)...)
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	now := w.now()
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

func (w *Watchdog) markUnrecorded(checks ...*registry.Entry) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := w.now()
	for _, check := range checks {
		w.record(check.Key, intent.Deadline{Since: now, TTL: check.TTL, Moved: now, Unrecorded: true})
	}
}

// Unrecorded reports whether a check's heartbeats leave no record, and its timer was
// restarted less than a TTL ago. Only the agent can then fail it, so it must not be moved.
func (w *Watchdog) Unrecorded(check *registry.Entry) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := w.now()
	d, _ := w.Log.Deadlines.Get(check.Key)
	return d.Unrecorded && !now.After(d.Moved.Add(d.TTL+margin)) &&
		!notFuture(w.Files.Heartbeat(check).At, now).After(d.Moved)
}

// record is called under w.mu.
func (w *Watchdog) record(check registry.Key, d intent.Deadline) {
	w.Log.Deadlines.Put(check, d)
	w.put = append(w.put, check)
}

// takeDue returns the deadlines that have come. Its cost does not grow with the others.
func (w *Watchdog) takeDue() map[registry.Key]intent.Deadline {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := w.now()
	due := map[registry.Key]intent.Deadline{}
	for _, key := range append(w.put, w.timers.TakeDue(now)...) {
		d, ok := w.Log.Deadlines.Get(key)
		switch at := d.Since.Add(d.TTL + margin); {
		case !ok:
		case now.Before(at):
			w.timers.Set(key, at)
		default:
			due[key] = d
		}
	}
	w.put = nil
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

// look deals with the deadlines that are due, and returns how long it is until the next, if there is one.
func (w *Watchdog) look(ctx context.Context) (pause time.Duration, waits bool) {
	if due := w.takeDue(); len(due) > 0 {
		w.settleAll(ctx, due)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	now := w.now()
	if len(w.put) > 0 {
		return 0, true
	}
	return w.timers.Next().Sub(now), !w.timers.Next().IsZero()
}

func (w *Watchdog) settleAll(ctx context.Context, due map[registry.Key]intent.Deadline) {
	contents, err := w.Files.ReadSome(datadir.Selection{Entries: slices.Collect(maps.Keys(due))})
	r := &round{Watchdog: w, views: map[secret.Token]*registry.View{}}
	for key, d := range due {
		var again time.Time
		if err != nil {
			again = w.retryAt()
		} else if check := contents.Entries[key]; check != nil {
			again = r.settle(ctx, check, d)
		}
		if again.IsZero() {
			// A move may have renewed the deadline since it was read.
			w.Log.Deadlines.ExpireIf(key, func(current intent.Deadline) bool { return current == d })
		}
		w.timers.Set(key, again)
	}
}
