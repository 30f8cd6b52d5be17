package wait

import (
	"context"
	"time"
)

// QueryTime returns how long a blocking query may wait, whose sender began at started.
// It first sleeps until the sender has run for a second, or ctx has ended.
//
// A Consul or Nomad agent allows each address only so many connections, and counts a
// query's until its wait ends, even if the sender has gone. So a query waits no longer than
// its sender has run. Restarts at any rate then leave only a few queries behind.
func QueryTime(ctx context.Context, started time.Time) time.Duration {
	Sleep(ctx, time.Second-time.Since(started))
	return time.Since(started).Truncate(time.Second)
}

const (
	// shortestLimit is the least that a QueryLimit allows. A query that fails sooner was not too long.
	shortestLimit = 5 * time.Second
	// limitFor is how long a lower limit holds, since a restart of a server can look like one.
	limitFor = time.Hour
)

// QueryLimit learns how long a blocking query may wait. A server with a write time-out, or a
// proxy, ends a longer one with no answer, which is no sign that anything is down.
type QueryLimit struct {
	Longest time.Duration

	lost    bool // the last query had no answer
	lowered time.Duration
	until   time.Time
}

// Wait returns the longest that the next query may wait.
func (l *QueryLimit) Wait() time.Duration {
	if time.Now().Before(l.until) {
		return l.lowered
	}
	return l.Longest
}

// Lost is told of a blocking query that ended with no answer, and reports whether its length
// can be the cause. The caller then makes a plain read, in place of reporting a failure.
func (l *QueryLimit) Lost(after time.Duration) bool {
	l.lost = after >= shortestLimit
	return l.lost
}

// Ended is told of every other query. If the read after a lost query succeeds, the limit is halved.
func (l *QueryLimit) Ended(err error) {
	if l.lost && err == nil {
		l.lowered, l.until = max(l.Wait()/2, shortestLimit), time.Now().Add(limitFor)
	}
	l.lost = false
}
