package wait

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// FirstHangUp is how long Abandoned waits for an answer before it first hangs up.
const FirstHangUp = 5 * time.Minute

// Abandoned keeps requests open whose callers have given up. A Consul agent works on a request,
// and counts its connection, whether or not the caller is still there. Only its answer shows
// that it has finished.
//
// So that requests which will never be answered cannot block their senders for good, it hangs up on
// one at a time. It waits twice as long before each next one, until some request is answered.
// An agent that is stuck for a week is then left with eleven requests that nobody counts.
//
// The zero value is ready for use.
type Abandoned struct {
	once sync.Once
	turn chan struct{} // holds a value while a request is the next to be hung up on

	hungUp atomic.Int32 // since the last answer
}

// Keep returns a context for a request, which outlasts the caller's. Call finish once,
// when the request has ended.
func (a *Abandoned) Keep(caller context.Context) (ctx context.Context, finish func(answered bool)) {
	a.once.Do(func() { a.turn = make(chan struct{}, 1) })
	ctx, cancel := context.WithCancel(context.WithoutCancel(caller))
	stop := context.AfterFunc(caller, func() {
		if a.awaitHangUp(ctx) {
			cancel()
		}
	})
	return ctx, func(answered bool) {
		if answered {
			a.hungUp.Store(0)
		}
		stop()
		cancel()
	}
}

// awaitHangUp is false if the request ends first.
func (a *Abandoned) awaitHangUp(request context.Context) bool {
	select {
	case a.turn <- struct{}{}:
		defer func() { <-a.turn }()
	case <-request.Done():
		return false
	}
	if !Sleep(request, FirstHangUp<<a.hungUp.Load()) {
		return false
	}
	a.hungUp.Add(1)
	return true
}
