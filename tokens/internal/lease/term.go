package lease

import (
	"time"

	"regkeep/tokens/wait"
)

// Term is the lifetime of a lease or of a login, as last reported. It is stored
// in the leases file.
type Term struct {
	Start   time.Time     `json:"start"`
	Renewed time.Time     `json:"renewed"`
	Ends    time.Time     `json:"ends,omitzero"`   // zero: never, or unknown
	Grant   time.Duration `json:"grant,omitzero"`  // what a full renewal gives
	Final   bool          `json:"final,omitzero"`  // renewal no longer extends it
	Jitter  float64       `json:"jitter,omitzero"` // below 1; kept so that a restart keeps the schedule
	// Unsure says that the clock has moved since the issuer last said how long is left.
	Unsure bool `json:"unsure,omitzero"`
}

// NewTerm returns a term without end if ttl is zero. Jitter is a random number in [0, 1).
func NewTerm(start time.Time, ttl time.Duration, renewable bool, jitter float64) Term {
	t := Term{Start: start, Renewed: start, Grant: ttl, Final: !renewable, Jitter: jitter}
	if ttl > 0 {
		t.Ends = start.Add(ttl)
	}
	return t
}

// Widened is for one of many leases that were made at once. It is renewed and replaced
// in a window three times as wide, which ends no later.
func (t Term) Widened() Term {
	t.Jitter = 3*t.Jitter - 2
	return t
}

// Extended returns the term after a renewal. Less than a full grant means that
// the maximum TTL is near.
func (t Term) Extended(at time.Time, ttl time.Duration, renewable bool) Term {
	t.Renewed, t.Ends, t.Unsure = at, at.Add(ttl), false
	t.Final = !renewable || ttl <= 0 || ttl < t.Grant
	return t
}

// Observed returns the term of something that a cache renews, given the time
// left. The cache renews with more than a fifth of a grant left, so less means
// that the maximum TTL is near.
func (t Term) Observed(at time.Time, left time.Duration) Term {
	t.Renewed, t.Ends, t.Unsure = at, at.Add(left), false
	t.Final = left <= t.Grant/5
	return t
}

// Rebased returns the term with its times counted from now, so that they have its monotonic reading
// and later steps of the clock leave them alone. A term that was renewed after now is moved back.
func (t Term) Rebased(now time.Time) Term {
	back := max(t.Renewed.Sub(now), 0)
	for _, at := range []*time.Time{&t.Start, &t.Renewed, &t.Ends} {
		if !at.IsZero() {
			*at = now.Add(at.Sub(now) - back)
		}
	}
	t.Start = wait.Earliest(t.Start, t.Renewed)
	return t
}

// Unknown returns the term when nobody can say how much of it is left. It is to be replaced
// at once, and counts as alive for as long as it could be.
func (t Term) Unknown(now time.Time) Term {
	t.Renewed, t.Ends, t.Final, t.Unsure = now, now.Add(t.Grant), true, true
	return t
}

// Renewable reports whether a renewal can extend the term.
func (t Term) Renewable() bool { return !t.Final && !t.Ends.IsZero() }

// Over reports whether the term has ended.
func (t Term) Over(now time.Time) bool { return Passed(t.Ends, now) }

// RenewAt comes well before ReplaceAt, to leave time for retries.
func (t Term) RenewAt() time.Time { return between(t.Renewed, t.Ends, 0.40+0.10*t.Jitter) }

// ReplaceAt is about two thirds through the whole life once its end is known,
// and until then two thirds through the last grant, a point that is reached
// only while renewal fails. It is zero for a term without end.
func (t Term) ReplaceAt() time.Time {
	if t.Ends.IsZero() {
		return time.Time{}
	}
	if t.Unsure {
		return t.Renewed
	}
	from := t.Renewed
	if t.Final {
		from = t.Start
	}
	return between(from, t.Ends, 0.60+0.10*t.Jitter)
}

// WarnAt is nine tenths through a life whose end is known, and otherwise zero.
func (t Term) WarnAt() time.Time {
	if !t.Final || t.Ends.IsZero() {
		return time.Time{}
	}
	return between(t.Start, t.Ends, 0.9)
}

// Passed reports whether t has come. A zero time never does.
func Passed(t, now time.Time) bool { return !t.IsZero() && !now.Before(t) }

// between returns the time that is the given part of the way from one time to another.
func between(from, to time.Time, part float64) time.Time {
	return from.Add(time.Duration(part * float64(to.Sub(from))))
}
