package timing

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/cenkalti/backoff/v4"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/wait"
)

// Pace is the shortest and the longest wait between attempts.
type Pace struct{ first, last time.Duration }

// ConsulPace is for questions to the Consul servers.
func ConsulPace() Pace { return Pace{50 * time.Millisecond, 20 * time.Second} }

// AgentPace is for a local agent that will accept a token within a minute.
func AgentPace() Pace { return Pace{250 * time.Millisecond, 2 * time.Second} }

// NoAgentPace is for a local agent that is not running.
func NoAgentPace() Pace { return Pace{50 * time.Millisecond, 600 * time.Millisecond} }

// IssuerPace is for logins, mints, renewals and revocations.
func IssuerPace() Pace { return Pace{250 * time.Millisecond, 30 * time.Second} }

// TrialPace is for the one request with which a node tries an issuer that is down, for all its tokens.
func TrialPace() Pace { return Pace{250 * time.Millisecond, 5 * time.Second} }

// LocalPace is for the leases file and the sinks.
func LocalPace() Pace { return Pace{250 * time.Millisecond, 10 * time.Second} }

// SlowPace is for what is costly or not urgent, such as the operator's command.
func SlowPace() Pace { return Pace{time.Second, time.Minute} }

// Retry spaces the attempts at one job, with jitter. The zero value allows an
// attempt at once.
type Retry struct {
	At     time.Time // when the next attempt is allowed
	waits  *backoff.ExponentialBackOff
	outage int // the issuer's outage that caused the last failure, or zero
}

// Failed puts off the next attempt.
func (r *Retry) Failed(p Pace) {
	if r.waits == nil {
		r.waits = backoff.NewExponentialBackOff(backoff.WithInitialInterval(p.first), backoff.WithMaxInterval(p.last),
			backoff.WithMultiplier(1.3), backoff.WithMaxElapsedTime(0))
	}
	r.waits.MaxInterval = p.last // the cause may have changed
	r.At, r.outage = time.Now().Add(r.waits.NextBackOff()), 0
}

// FailedWith is Failed for an issuer's error. If an outage caused that, the wait can be ended early.
func (r *Retry) FailedWith(err error, p Pace) {
	r.Failed(p)
	if e, ok := errors.AsType[lease.OutageError](err); ok {
		r.outage = e.Outage()
	}
}

// returnJitter spreads the attempts that the end of an outage sets off.
const returnJitter = 250 * time.Millisecond

// FollowOutage ends a wait whose outage is over. It takes IssuerStatus.Outage.
func (r *Retry) FollowOutage(current int) {
	if r.outage != 0 && r.outage < current {
		r.At, r.outage = wait.Earliest(r.At, time.Now().Add(rand.N(returnJitter))), 0
	}
}

// EndOutage allows an attempt at once if an outage caused the wait.
func (r *Retry) EndOutage() {
	if r.outage != 0 {
		r.At, r.outage = time.Now(), 0
	}
}

// HasFailed reports whether Failed has been called.
func (r *Retry) HasFailed() bool { return r.waits != nil }
