// Package timing decides when a loop next wakes, and spaces the attempts at a job
// that fails. Unlike package lease, it reads the clock.
package timing

import (
	"context"
	"time"

	"regkeep/tokens/wait"
)

// longestSleep bounds the harm of a suspended machine or a stepped clock.
const longestSleep = time.Minute

// ReplaceTakes is how long a credential's file may be unreadable before that is reported. Some
// writers remove a file before they write the next.
const ReplaceTakes = 5 * time.Second

// NextWake collects, during one step of a loop, when the next step is needed.
type NextWake struct {
	At   time.Time // zero while nothing has asked for a step
	busy bool
}

// Reached reports whether all the times have come. If not, it asks for a step at
// the last of them.
func (w *NextWake) Reached(times ...time.Time) bool {
	last := wait.Latest(times...)
	if !last.After(time.Now()) {
		return true
	}
	w.At = wait.Earliest(w.At, last)
	return false
}

// Due is Reached for a job. Doing a job changes what is due, so another step
// follows at once; the job must therefore move one of its times or go away.
func (w *NextWake) Due(times ...time.Time) bool {
	if !w.Reached(times...) {
		return false
	}
	w.Now()
	return true
}

// Now asks for another step at once.
func (w *NextWake) Now() { w.At, w.busy = time.Now(), true }

// TakeBusy reports whether Now has been called, or a job was Due, since the last call.
func (w *NextWake) TakeBusy() (busy bool) {
	busy, w.busy = w.busy, false
	return busy
}

// Sleep waits for the next step or for the signal, which may be nil. It resets w,
// and reports whether ctx is still alive.
func (w *NextWake) Sleep(ctx context.Context, signal wait.Signal) bool {
	pause := longestSleep
	if !w.At.IsZero() {
		pause = min(pause, time.Until(w.At))
	}
	w.At = time.Time{}
	timer := time.NewTimer(pause)
	defer timer.Stop()
	select {
	case <-ctx.Done():
	case <-signal:
	case <-timer.C:
	}
	return ctx.Err() == nil
}
