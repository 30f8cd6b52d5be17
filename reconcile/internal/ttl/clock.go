package ttl

import (
	"time"

	"golang.org/x/sys/unix"

	"regkeep/registry/intent"
)

// The times of files and of the log are the wall clock's, while the agent's timers go by
// the time since boot. The two can be compared only as long as the wall clock has not
// been set, which shows as a change in what it takes for the time of the boot.

// stepTolerance is less than the watchdog's margin, so a smaller step does no harm.
const stepTolerance = 100 * time.Millisecond

// Clock returns the wall clock's time, without a monotonic reading, and the time since boot.
type Clock func() (wall time.Time, uptime time.Duration)

func systemClock() Clock {
	var sinceBoot unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &sinceBoot) // left at zero, each start counts as a step
	start := time.Now()
	return func() (time.Time, time.Duration) {
		now := time.Now()
		return now.Round(0), time.Duration(sinceBoot.Nano()) + now.Sub(start)
	}
}

// now returns the wall clock's time. If that has stepped, or the machine has booted, since
// the last look, nothing is known of any heartbeat's age, and every TTL counts from now.
// The caller holds w.mu.
func (w *Watchdog) now() time.Time {
	now, uptime := w.Clock()
	boot := now.Add(-uptime)
	mark, known := w.Log.Clock.Get(intent.WallClock)
	switch {
	case !known:
		w.Log.Clock.Note(intent.WallClock, intent.ClockMark{Boot: boot})
	case boot.Sub(mark.Boot).Abs() > stepTolerance:
		w.Log.Clock.Note(intent.WallClock, intent.ClockMark{Boot: boot, Stepped: now})
		w.agentDown = time.Time{}
		for key, d := range w.Log.Deadlines.All() {
			d.Since, d.Moved = now, now
			w.record(key, d)
		}
	}
	return now
}

// notFuture returns a file's time, or zero if that is from before the clock was set back.
func notFuture(written, now time.Time) time.Time {
	if written.After(now.Add(time.Second)) {
		return time.Time{}
	}
	return written
}
