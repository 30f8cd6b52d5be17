package timing

import (
	"time"

	"golang.org/x/sys/unix"
)

// clockSlack allows for rounding, and for a leap second.
const clockSlack = 2 * time.Second

// started is when the process began, and uptimeAtStart what the system's monotonic clock then read.
var started, uptimeAtStart = time.Now(), uptime()

func uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // without it, every restart counts as a step
	return time.Duration(now.Nano())
}

// ClockSetting returns the time that the wall clock now gives to the machine's start. It is the same
// in every process until the clock is stepped, or the machine is suspended or rebooted. Stored beside
// a time, it shows whether that time can still be compared with the clock.
func ClockSetting() time.Time {
	now := time.Now()
	steps := now.Round(0).Sub(started.Round(0)) - now.Sub(started)
	return started.Add(steps - uptimeAtStart).Round(time.Second).UTC()
}

// ClockMoved reports whether ClockSetting is no longer the given one, which may be zero for unknown.
func ClockMoved(setting time.Time) bool { return ClockSetting().Sub(setting).Abs() > clockSlack }
