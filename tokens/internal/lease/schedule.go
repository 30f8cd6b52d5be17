package lease

import (
	"time"

	"regkeep/tokens/wait"
)

// longestDelay is how long a scheduled rotation waits for the previous one.
const longestDelay = 30 * time.Second

// Cause says why a lease is to be replaced.
type Cause int

// The causes of a scheduled rotation.
const (
	Never         Cause = iota
	SourceChanged       // it came from another source
	NewLogin            // it belongs to an earlier login
	RunningOut          // it is near its end
	Interval            // it has been current for Schedule.Every
	ClockMoved          // nobody can say how long it has left
)

// Schedule holds what decides when a living, current token is replaced.
type Schedule struct {
	Current       Lease
	SourceChanged bool          // Current came from another source
	Parent        Parent        // the login that would make the next lease
	Every         time.Duration // the longest a lease stays current; 0 for no limit
	// Spread is for a Widened term. A new login then does not replace every lease at once.
	Spread bool
}

// Next returns when and why to replace the token. The time is zero for never.
func (s Schedule) Next() (time.Time, Cause) {
	term, parent := s.Current.Term, s.Parent.Term
	switch {
	case s.SourceChanged:
		return term.Start, SourceChanged
	case term.Unsure:
		return term.Renewed, ClockMoved
	case s.Parent.ID != "" && s.Parent.ID != s.Current.Parent:
		at := wait.Latest(term.Start, parent.Start)
		// Only a login that regkeep replaced itself is sure to live on.
		if ends := wait.Earliest(s.Current.ParentEnds, term.Ends); s.Spread && s.Parent.Replaced && s.Current.ParentEnds.After(at) && ends.After(at) {
			at = between(at, ends, (1-term.Jitter)/6)
		}
		return at, NewLogin
	}
	at, cause := term.ReplaceAt(), RunningOut
	// When the parent ends first, a new lease would die at the same moment.
	parentEndsFirst := parent.Final && !parent.Ends.IsZero() && !parent.Ends.After(term.Ends.Add(time.Second))
	if parentEndsFirst || at.IsZero() {
		at, cause = time.Time{}, Never
	}
	if end := s.intervalEnd(); !end.IsZero() && wait.Earliest(at, end).Equal(end) {
		return end, Interval
	}
	return at, cause
}

// intervalEnd is a little early, so that nodes started together drift apart.
func (s Schedule) intervalEnd() time.Time {
	if s.Every <= 0 {
		return time.Time{}
	}
	t := s.Current.Term
	return between(t.Start, t.Start.Add(s.Every), 0.9+0.1*t.Jitter)
}

// Forecast is the next rotation if renewals go on working; zero if unknown.
func (s Schedule) Forecast() time.Time {
	at, cause := s.Next()
	if cause == RunningOut && !s.Current.Term.Final {
		at = s.intervalEnd()
	}
	if s.Parent.Replaced && s.Parent.Term.Final {
		at = wait.Earliest(at, s.Parent.Term.ReplaceAt())
	}
	return at
}

// Delayed returns how late a rotation may be while an earlier lease is still in
// use. Expires is when the current token does, or zero.
func Delayed(due, expires time.Time, every time.Duration) time.Time {
	delay := longestDelay
	if !expires.IsZero() {
		delay = min(delay, expires.Sub(due)/4)
	}
	if every > 0 {
		delay = min(delay, every/2)
	}
	return due.Add(delay)
}

// RevokeBy returns the latest time to revoke a lease: a little before it expires.
// It is zero if expires is.
func RevokeBy(start, expires time.Time) time.Time {
	if expires.IsZero() {
		return time.Time{}
	}
	return expires.Add(-min(expires.Sub(start)/10, time.Second))
}
