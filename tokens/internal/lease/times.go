package lease

import "time"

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

// Passed reports whether t has come. A zero time never does.
func Passed(t, now time.Time) bool { return !t.IsZero() && !now.Before(t) }

// between returns the time that is the given part of the way from one time to another.
func between(from, to time.Time, part float64) time.Time {
	return from.Add(time.Duration(part * float64(to.Sub(from))))
}
