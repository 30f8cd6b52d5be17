package timing

import (
	"time"

	"github.com/cenkalti/backoff/v4"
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
	waits *backoff.ExponentialBackOff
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
	if l.count <= freeLosses {
		return
	}
	if l.waits == nil {
		l.waits = backoff.NewExponentialBackOff(backoff.WithInitialInterval(firstGap), backoff.WithMaxInterval(longestGap),
			backoff.WithMultiplier(2), backoff.WithRandomizationFactor(0), backoff.WithMaxElapsedTime(0))
	}
	l.gap = l.waits.NextBackOff()
}

// Gap returns the least time between the last token and the next.
func (l *Losses) Gap() time.Duration { return max(l.gap, MinGap) }
