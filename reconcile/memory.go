package reconcile

import (
	"errors"
	"math/rand/v2"
	"time"

	"regkeep/reconcile/guard"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// action is something that a pass does. The words appear in the history.
type action string

const (
	actMove       action = "move"
	actRepair     action = "repair"
	actDelete     action = "delete"
	actRegister   action = "register"
	actDeregister action = "deregister"
	actRestore    action = "restore"
	actTombstone  action = "clear-tombstone"
	actExpire     action = "expire-ttl"
	actForget     action = "forget"
)

// task is an action on one entry.
type task struct {
	action action
	key    registry.Key
}

// sinceMap has the time from which the need for each task has been seen without
// a break.
type sinceMap map[task]time.Time

// carry notes in next that t is needed now, and returns since when it has been.
func (old sinceMap) carry(next sinceMap, t task, now time.Time) time.Time {
	since, ok := old[t]
	if !ok {
		since = now
	}
	next[t] = since
	return since
}

// setback is a run of attempts at one task that did not settle it.
type setback struct {
	attempts int
	until    time.Time
	err      error // nil if the request was accepted, but the need remains
	token    secret.Token
	retried  bool // there is a new token since, which may succeed
}

// stuck reports whether the task is failing for more than a moment.
func (s setback) stuck() bool {
	return s.err != nil && !s.retried && (s.attempts >= 4 || lasting(s.err))
}

func lasting(err error) bool {
	return errors.Is(err, consul.ErrDenied) || errors.Is(err, consul.ErrRefused)
}

type setbacks map[task]setback

// pause is the wait after so many earlier attempts. It doubles up to a limit, and
// is random in its upper half, so that nodes that failed together retry apart.
func pause(first, limit time.Duration, attempts int) time.Duration {
	longest := min(first<<min(attempts, 10), limit)
	return longest - rand.N(longest/2)
}

// note records an attempt, and reports whether it went otherwise than the last.
func (s setbacks) note(t task, token secret.Token, err error) (news bool) {
	if errors.Is(err, guard.ErrChanged) {
		return false // the owner got there first, which is no failure
	}
	last := s[t]
	wait, limit := 250*time.Millisecond, 30*time.Second
	if lasting(err) {
		wait, limit = 4*time.Second, 5*time.Minute
	}
	s[t] = setback{attempts: last.attempts + 1, err: err, token: token, until: time.Now().Add(pause(wait, limit, last.attempts))}
	return err != nil && (last.err == nil || last.err.Error() != err.Error())
}
