package timing

import (
	"time"
)

const (
	// MinGap is the least time between two mints or two logins, whatever their reasons.
	MinGap = 500 * time.Millisecond
	// After freeLosses tokens in a row have died within shortLife, the gap doubles
	// with each further one, from firstGap up to longestGap.
	freeLosses = 3
	shortLife  = 5 * time.Minute
	firstGap   = 2 * time.Second
	longestGap = time.Minute
)

// Losses slows down mints or logins whose tokens keep dying early. The zero value
// has seen none.
type Losses struct {
	count int
	gap   time.Duration
}

// Died notes the death of a token at the given age. A long life ends the series.
func (l *Losses) Died(age time.Duration) {
	if age > shortLife {
		*l = Losses{}
	} else {
		l.Add()
	}
}

// Add counts one loss.
func (l *Losses) Add() {
	l.count++
	if l.count > freeLosses {
		l.gap = min(max(2*l.gap, firstGap), longestGap)
	}
}

// Gap returns the least time between the last token and the next.
func (l *Losses) Gap() time.Duration { return max(l.gap, MinGap) }
