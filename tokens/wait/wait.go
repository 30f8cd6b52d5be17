// Package wait has the ways in which regkeep's loops wait: a pause that ends early
// with a context, work that may go on for a while after one, a blocking query, and a Signal.
// Earliest and Latest say until when.
package wait

import (
	"context"
	"time"
)

// Sleep waits for d, and reports whether ctx is still alive.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

// Beat is the step of everything that the daemon does at rest. Waking the process costs more than
// any of those jobs, so they all run at the same instants.
const Beat = 750 * time.Millisecond

// NextBeat returns the first multiple of period, by the wall clock, that is after t.
func NextBeat(t time.Time, period time.Duration) time.Time {
	return t.Add(period - time.Duration(t.UnixNano())%period)
}

// UntilBeat is Sleep until the next multiple of period, which should be a multiple of Beat.
func UntilBeat(ctx context.Context, period time.Duration) bool {
	return Sleep(ctx, time.Until(NextBeat(time.Now(), period)))
}

// Outlive returns a context that ends a grace after its parent. It is for a
// request whose answer is needed once it has been sent.
func Outlive(parent context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(parent))
	stop := context.AfterFunc(parent, func() { time.AfterFunc(grace, cancel) })
	return ctx, func() { stop(); cancel() }
}

// Earliest ignores zero times, which stand for "never".
func Earliest(times ...time.Time) (first time.Time) {
	for _, t := range times {
		if !t.IsZero() && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}

// Latest returns the last of the times, or zero if there are none.
func Latest(times ...time.Time) (last time.Time) {
	for _, t := range times {
		if t.After(last) {
			last = t
		}
	}
	return last
}
