package task

import (
	"time"

	"regkeep/tokens/wait"
)

// Clock is the time of one plan. It collects when the next plan is due.
type Clock struct {
	Now  time.Time
	Next time.Time // zero if nothing is waited for
}

// Reached reports whether a time has come, and else notes it as due.
func (c *Clock) Reached(t time.Time) bool {
	if !c.Now.Before(t) {
		return true
	}
	c.Next = wait.Earliest(c.Next, t)
	return false
}
