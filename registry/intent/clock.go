package intent

import "time"

// WallClock is the key of the one row of Log.Clock.
const WallClock = "wall"

// ClockMark says whether the times in the log and of files can be compared with the clock.
type ClockMark struct {
	// Boot is the wall clock less the time since boot. It changes with a step, and with a boot.
	Boot time.Time `json:"boot"`
	// Stepped is when Boot was last seen to have changed.
	Stepped time.Time `json:"stepped,omitzero"`
}
