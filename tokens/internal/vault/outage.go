package vault

import (
	"net/http"
	"sync"
	"time"

	"regkeep/tokens/internal/timing"
)

// downAfter is how many requests in a row must find Vault down before others are held back.
// One sealed node behind a load balancer is no outage.
const downAfter = 3

// outages lets all of a node's tokens share what one of them finds out about Vault. While Vault
// is down, one request now and then tries it for all. The others get that request's error.
type outages struct {
	// ended is called when Vault answers again. It must not block.
	ended func()

	mu       sync.Mutex
	over     int // how many outages have ended
	failures int // in a row
	last     *requestError
	trials   timing.Retry
}

// stall is for one kind of request that Vault passes on to Consul. While Consul does not answer
// Vault, each mint that is given up may leave a token, and each revocation keeps its caller from
// renewing. So after one has waited in vain, they go one at a time. It needs outages.mu.
type stall struct {
	last   *requestError // nil unless the last request waited in vain
	trying bool
}

// current numbers the present outage, or else the next.
func (o *outages) current() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.over + 1
}

// tryNow lets the next request through.
func (o *outages) tryNow() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.trials.At = time.Time{}
}

// guard calls send, unless the request is held back. S is nil if Vault answers the request alone.
// Send reports whether the caller gave up, which says nothing about Vault.
func (o *outages) guard(s *stall, send func() (failure *requestError, interrupted bool)) *requestError {
	outage, isTrial, held := o.admit(s)
	if held != nil {
		return held
	}
	start := time.Now()
	failure, interrupted := send()
	stalled := s != nil && failure != nil && time.Since(start) >= requestTimeout

	o.mu.Lock()
	if isTrial {
		s.trying = false
	}
	ended := false
	switch {
	case interrupted:
	case stalled:
		failure.outage, s.last = outage, failure
	case failure != nil && failure.showsVaultDown():
		failure.outage, o.last = outage, failure
		o.failures++
	default:
		ended = o.noteAnswer(s)
	}
	o.mu.Unlock()
	if ended {
		o.ended()
	}
	return failure
}

// admit returns the error for a request that is held back. IsTrial is set for the one that tries a stall.
func (o *outages) admit(s *stall) (outage int, isTrial bool, held *requestError) {
	o.mu.Lock()
	defer o.mu.Unlock()
	outage = o.over + 1
	down := o.failures >= downAfter
	switch {
	case s != nil && s.last != nil && s.trying:
		return outage, false, s.last.repeatedIn(outage)
	case down && time.Now().Before(o.trials.At):
		return outage, false, o.last.repeatedIn(outage)
	case down:
		o.trials.Failed(timing.TrialPace())
	}
	if s != nil && s.last != nil {
		s.trying, isTrial = true, true
	}
	return outage, isTrial, nil
}

// noteAnswer reports whether the answer ends an outage or a stall. It needs mu.
func (o *outages) noteAnswer(s *stall) (ended bool) {
	ended = o.failures > 0 || s != nil && s.last != nil
	if ended {
		o.over++
	}
	o.failures, o.last, o.trials = 0, nil, timing.Retry{}
	if s != nil {
		s.last = nil
	}
	return ended
}

// showsVaultDown reports whether any other request would have failed in the same way.
func (e *requestError) showsVaultDown() bool {
	switch e.status {
	case 0, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return true
	}
	return e.status == http.StatusInternalServerError && e.says("active cluster node not found")
}

func (e *requestError) repeatedIn(outage int) *requestError {
	repeated := *e
	repeated.outage = outage
	return &repeated
}

// Outage makes the error a lease.OutageError.
func (e *requestError) Outage() int { return e.outage }
