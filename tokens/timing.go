package tokens

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// longestSleep bounds the harm of a suspended machine or a stepped clock.
const longestSleep = time.Minute

// pace is the shortest and the longest wait between attempts.
type pace struct{ first, last time.Duration }

func consulPace() pace  { return pace{50 * time.Millisecond, 20 * time.Second} }
func vaultPace() pace   { return pace{250 * time.Millisecond, 30 * time.Second} }
func localPace() pace   { return pace{250 * time.Millisecond, 10 * time.Second} }
func commandPace() pace { return pace{time.Second, time.Minute} }

// retry spaces the attempts at one job, with jitter. The zero value allows an
// attempt at once.
type retry struct {
	at    time.Time
	waits *backoff.ExponentialBackOff
}

func (r *retry) failed(p pace) {
	if r.waits == nil {
		r.waits = backoff.NewExponentialBackOff(backoff.WithInitialInterval(p.first), backoff.WithMaxInterval(p.last),
			backoff.WithMultiplier(1.3), backoff.WithMaxElapsedTime(0))
	}
	r.waits.MaxInterval = p.last // the cause may have changed
	r.at = time.Now().Add(r.waits.NextBackOff())
}

// alarm collects, during one step of a loop, when the next step is needed.
type alarm struct{ next time.Time }

// reached reports whether all the times have come. If not, it sets the alarm
// for the last of them.
func (a *alarm) reached(times ...time.Time) bool {
	last := latest(times...)
	if !last.After(time.Now()) {
		return true
	}
	a.next = earliest(a.next, last)
	return false
}

// due is reached for a job. Doing a job changes what is due, so another step
// follows at once; the job must therefore move one of its times or go away.
func (a *alarm) due(times ...time.Time) bool {
	if !a.reached(times...) {
		return false
	}
	a.again()
	return true
}

func (a *alarm) again() { a.next = time.Now() }

// sleep waits for the alarm or a signal, and reports whether to go on.
func (a *alarm) sleep(ctx context.Context, wake signal) bool {
	wait := longestSleep
	if !a.next.IsZero() {
		wait = min(wait, time.Until(a.next))
	}
	a.next = time.Time{}
	timer := time.NewTimer(wait)
	defer timer.Stop()
	select {
	case <-ctx.Done():
	case <-wake:
	case <-timer.C:
	}
	return ctx.Err() == nil
}

// signal wakes a loop. Sending never blocks, and signals merge.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// earliest ignores zero times, which stand for "never".
func earliest(times ...time.Time) (first time.Time) {
	for _, t := range times {
		if !t.IsZero() && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}

func latest(times ...time.Time) (last time.Time) {
	for _, t := range times {
		if t.After(last) {
			last = t
		}
	}
	return last
}

func passed(t, now time.Time) bool { return !t.IsZero() && !now.Before(t) }

func between(from, to time.Time, part float64) time.Time {
	return from.Add(time.Duration(part * float64(to.Sub(from))))
}
