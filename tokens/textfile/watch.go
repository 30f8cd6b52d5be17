package textfile

import (
	"context"
	"slices"
	"time"

	"regkeep/tokens/wait"
)

// mostWaits is how many times a reading waits for files that keep changing.
const mostWaits = 6

// Timing says how soon Watch reacts.
type Timing struct {
	// Poll is how often the files are examined.
	Poll time.Duration
	// A reading waits until nothing has changed for Quiet, so that a write in place can finish.
	Quiet time.Duration
	// Again is how soon a reading follows one that has asked for another.
	Again time.Duration
}

// Watch calls read at the start and after each change to the files that stamps examines, until ctx ends.
// If read returns true, it is called again even if nothing has changed.
//
// It polls, since that follows any link, works on any file system, and leaves the kernel's few
// inotify instances to the race guard.
func Watch(ctx context.Context, timing Timing, stamps func() []Stamp, read func() (again bool)) {
	// With nothing seen, the first poll reads again: a write may have been under way at the start.
	var seen []Stamp
	again, readAt := read(), time.Now()
	for wait.UntilBeat(ctx, timing.Poll) {
		if seen != nil && !anyOutdated(seen) && (!again || time.Since(readAt) < timing.Again) {
			continue
		}
		for range mostWaits {
			seen = stamps()
			if !wait.Sleep(ctx, timing.Quiet) || !anyOutdated(seen) {
				break
			}
		}
		again, readAt = read(), time.Now()
	}
}

func anyOutdated(stamps []Stamp) bool { return slices.ContainsFunc(stamps, Stamp.Outdated) }
