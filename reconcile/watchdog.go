package reconcile

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

const (
	// ttlMargin keeps the watchdog behind Consul's own timer, so that it never
	// fails a check that Consul would have let pass.
	ttlMargin = 250 * time.Millisecond
	// moveWithin stands for the end of a move until that is known.
	moveWithin = time.Minute
)

// watchdog fails a TTL check when its true time is up. A replay restarts the
// agent's timer, so repeated moves would keep a dead application passing.
//
// Each move leaves a deadline in the log. It ends with the first heartbeat or
// registration after the move, since from then on the agent's timer is right.
type watchdog struct {
	Options
	token atomic.Pointer[secret.Token]
	wake  chan struct{}
	stop  func()
}

func startWatchdog(o Options) *watchdog {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	w := &watchdog{Options: o, wake: make(chan struct{}, 1), stop: func() { cancel(); running.Wait() }}
	running.Go(func() {
		for ctx.Err() == nil {
			var due <-chan time.Time
			if next := w.round(ctx, time.Now()); !next.IsZero() {
				due = time.After(max(time.Until(next), ttlMargin))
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

// setToken gives the token to fail checks with, and has the deadlines looked at.
func (w *watchdog) setToken(token *secret.Token) {
	w.token.Store(token)
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// expect notes the true state of a unit's timers, for the log to hold before the
// move is made.
func (w *watchdog) expect(u *registry.Unit) {
	for _, check := range ttlChecks(u) {
		// The agent starts the timer at each registration, but ours do not count.
		since := check.Written
		if old, ok := w.Log.Deadlines.Get(check.Key); ok && !check.Written.After(old.Moved) {
			since = old.Since
		}
		w.Log.Deadlines.Put(check.Key, intent.Deadline{
			Since: later(since, w.DataDir.Heartbeat(check)), TTL: check.TTL, Moved: time.Now().Add(moveWithin),
		})
	}
}

// moved closes the note, if it is still open. If the owner wrote meanwhile, that restarted the timer
// by right.
func (w *watchdog) moved(u *registry.Unit, ownerWrote bool) {
	now := time.Now()
	end := now
	if u.Head.Mesh || u.Sidecar != nil {
		end = now.Add(time.Second) // the agent repeats a proxy's registration a moment later
	}
	for _, check := range ttlChecks(u) {
		if d, ok := w.Log.Deadlines.Get(check.Key); ok && d.Moved.After(end) {
			if d.Moved = end; ownerWrote {
				d.Since = now
			}
			w.Log.Deadlines.Put(check.Key, d)
		}
	}
}

func ttlChecks(u *registry.Unit) []*registry.Entry {
	var checks []*registry.Entry
	for _, e := range u.Entries() {
		if e.TTL > 0 {
			checks = append(checks, e)
		}
	}
	return checks
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// round deals with the deadlines that are due, and returns when the next is.
func (w *watchdog) round(ctx context.Context, now time.Time) (next time.Time) {
	var files registry.Set
	var failing map[string]consul.Status
	for key, d := range w.Log.Deadlines.All() {
		due := d.Since.Add(d.TTL + ttlMargin)
		if !now.Before(due) {
			if files == nil {
				contents, err := w.Mirror.Read()
				if err != nil {
					return now.Add(retryEvery)
				}
				files = contents.Entries
			}
			due = w.settle(ctx, files[key], key, d, &failing)
		}
		if !due.IsZero() && (next.IsZero() || due.Before(next)) {
			next = due
		}
	}
	return next
}

// settle handles one deadline that is due, and returns when to look again.
// failing is read when first needed, once a round.
func (w *watchdog) settle(ctx context.Context, check *registry.Entry, key registry.Key, d intent.Deadline, failing *map[string]consul.Status) time.Time {
	// A move may have renewed the deadline since it was read.
	unchanged := func(now intent.Deadline) bool { return now == d }
	retry := time.Now().Add(retryEvery)
	if check == nil || check.Written.After(d.Moved) || time.Now().After(d.Moved.Add(d.TTL+ttlMargin)) {
		w.Log.Deadlines.ExpireIf(key, unchanged)
		return time.Time{}
	}
	token := w.token.Load()
	if token == nil {
		token = &check.Token // ours, since we moved it; the agent may still take it
	}
	if beat := w.DataDir.Heartbeat(check); beat.After(d.Moved) {
		w.Log.Deadlines.ExpireIf(key, unchanged)
		return time.Time{}
	} else if due := beat.Add(d.TTL + ttlMargin); time.Now().Before(due) {
		return due
	}
	if *failing == nil {
		var err error
		if *failing, err = w.Consul.NotPassing(ctx, *token); err != nil {
			return retry
		}
	}
	if (*failing)[key.ID].Status != registry.Critical {
		if err := w.Consul.FailTTL(ctx, *token, key.ID, "TTL expired"); err != nil {
			w.Logger.Debug("could not fail an expired TTL check", "id", key.ID, "error", err)
			return retry
		}
		w.Log.Append(intent.Event{Action: string(actExpire), Kind: string(key.Kind), ID: key.ID, Reason: "no heartbeat within its TTL, whose timer a move had restarted"})
		w.Wake()
	}
	w.Log.Deadlines.ExpireIf(key, unchanged)
	return time.Time{}
}
