// Package extension decides which workload tokens are extended: those that the leader still
// knew just before they expired. Once one has expired, Consul no longer tells whether it was
// revoked first, so the question is asked in time and the answer is kept in the intent log.
// So are the token's rights, since an extension may do only what the token could.
package extension

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// A token is asked about twice before it expires. The first answer serves if there is
	// no second. The second leaves room for clocks that differ.
	firstBefore = 5 * time.Second
	lastBefore  = 2 * time.Second

	askWithin  = time.Second
	askAgainIn = 250 * time.Millisecond
	// keepGone is how long a service that has left the agent may come back under its token.
	keepGone = 24 * time.Hour
)

// Tracker is not safe for concurrent use.
type Tracker struct {
	consul  *consul.Client
	history intentlog.History
	// undecided has the tokens that are yet to expire.
	undecided map[secret.Token]bool
	retry     time.Time // no question before this, after one that got no answer
	failure   error     // why the last question got none
	next      time.Time
}

// NewTracker returns a Tracker that follows no token yet.
func NewTracker(client *consul.Client, history intentlog.History) *Tracker {
	return &Tracker{consul: client, history: history, undecided: map[secret.Token]bool{}}
}

// Follow notes that a service is on someone else's token, of which the servers said status.
func (t *Tracker) Follow(token secret.Token, status tokenhealth.Status, service intent.WorkloadService, agent Agent) {
	w, known := t.history.Log.Workloads.Get(token.Fingerprint())
	if !known {
		w = intent.Workload{Digest: intent.DigestOf(token), Expires: status.Expires}
	}
	lives := !status.Dead && time.Now().Before(w.Expires)
	if w.Extended || w.Revoked || !known && !lives {
		return
	}
	listed := slices.ContainsFunc(w.Services, func(s intent.WorkloadService) bool { return s.ID == service.ID })
	wanted := union(w.Wanted, agent.wanted(service))
	if lives && (!listed || len(wanted) > len(w.Wanted)) {
		if w.Unasked() {
			w.Alive = time.Time{} // so that it is asked again, about its rights too
		}
		if !listed {
			w.Services = append(slices.Clone(w.Services), service)
		}
		w.Wanted = wanted
		t.history.Log.Workloads.Put(token.Fingerprint(), w)
	}
	if !t.undecided[token] && (lives || !w.Alive.IsZero()) {
		t.undecided[token], t.next = true, time.Now()
	}
}

// Next is when Decide has work. Zero is never.
func (t *Tracker) Next() time.Time { return t.next }

// Decide asks about the tokens that are about to expire, and returns those that it has extended.
func (t *Tracker) Decide(ctx context.Context, agent Agent) map[secret.Token]bool {
	if t.next.IsZero() || time.Now().Before(t.next) {
		return nil
	}
	t.next = time.Time{}
	extended := map[secret.Token]bool{}
	for token := range t.undecided {
		before, _ := t.history.Log.Workloads.Get(token.Fingerprint()) // if it is forgotten, it has expired
		w, next := t.decide(ctx, token, before)
		if w.Extended && w.Unasked() {
			w = agent.keepRegistered(w, func(e *registry.Entry) bool { return e.Token == token })
		}
		if w.Extended || w.Revoked || !w.Alive.Equal(before.Alive) {
			t.history.Log.Workloads.Put(token.Fingerprint(), w)
		}
		if next.IsZero() {
			delete(t.undecided, token)
		}
		t.next = wait.Earliest(t.next, next)
		if w.Extended {
			extended[token] = true
			t.announce(token, w, agent)
		}
	}
	return extended
}

// decide returns the record as it now stands, and when to look at it again.
func (t *Tracker) decide(ctx context.Context, token secret.Token, w intent.Workload) (intent.Workload, time.Time) {
	now, due := time.Now(), w.Expires.Add(-lastBefore)
	if !now.Before(w.Expires) {
		w.Extended = !w.Alive.IsZero()
		if !w.Extended && t.failure != nil {
			for _, s := range w.Services {
				t.history.Failed(extendTask(s), s.Role, fmt.Errorf("its token expired unconfirmed: %w", t.failure))
			}
		}
		return w, time.Time{}
	}
	if w.Alive.IsZero() {
		due = w.Expires.Add(-firstBefore)
	}
	due = wait.Latest(due, t.retry)
	if now.Before(due) {
		return w, due
	}
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	had, err := t.ask(ctx, token, w.Wanted)
	t.failure = nil
	switch {
	case err == nil && now.Before(w.Expires.Add(-lastBefore)):
		w.Alive, w.Had = now, had
		return w, w.Expires.Add(-lastBefore)
	case err == nil:
		w.Alive, w.Had, w.Extended = now, had, true
		return w, time.Time{}
	case errors.Is(err, secret.ErrDead) && time.Now().Before(w.Expires):
		w.Revoked = true
		return w, time.Time{}
	}
	t.retry, t.failure = time.Now().Add(askAgainIn), err
	return w, t.retry
}

// ask returns which of the wanted rights a token has, if the leader knows the token.
func (t *Tracker) ask(ctx context.Context, token secret.Token, wanted []consul.Right) ([]consul.Right, error) {
	if _, err := t.consul.Describe(ctx, token, consul.Consistent); err != nil {
		return nil, err
	}
	had, err := t.consul.Has(ctx, token, wanted...)
	if errors.Is(err, secret.ErrDead) {
		return nil, errors.New("the agent does not know the token") // only the leader's word makes it revoked
	}
	return had, err
}

func extendTask(s intent.WorkloadService) task.Task {
	return task.Task{Action: task.Extend, Key: registry.ServiceKey(s.ID)}
}

func (t *Tracker) announce(token secret.Token, w intent.Workload, agent Agent) {
	reason := fmt.Sprintf("its token was alive %s before it expired, so the gateway swaps it for the service's own",
		w.Expires.Sub(w.Alive).Round(100*time.Millisecond))
	for _, s := range w.Services {
		switch err := agent.mayMove(token.Fingerprint(), w, s); {
		case err == nil:
			t.history.Announce(extendTask(s), reason, token.Fingerprint(), s.Role)
		case !s.Ended:
			t.history.Failed(extendTask(s), s.Role, err)
		}
	}
}

// Extended returns the IDs of the services that may leave each extended token, as they are registered now.
func (t *Tracker) Extended(agent Agent) map[secret.Fingerprint][]string {
	all := map[secret.Fingerprint][]string{}
	for token, w := range t.history.Log.Workloads.All() {
		for _, s := range w.Services {
			if w.Extended && agent.mayMove(token, w, s) == nil {
				all[token] = append(all[token], s.ID)
			}
		}
	}
	return all
}

// Node is what Review goes by.
type Node struct {
	Agent
	Knows func(registry.Key) bool
	// ForeignToken returns the token that a service is on, or "" if that is regkeep's or it has no file.
	ForeignToken func(registry.Key) secret.Fingerprint
	Nomad        *nomad.NodeReport // may be nil
}

// Review notes the services that have left the agent, whose allocations have ended, or that are
// on a newer token of their owner's. It forgets the tokens that are of no more use.
func (t *Tracker) Review(node Node) {
	now, table := time.Now(), t.history.Log.Workloads
	for token, w := range table.All() {
		services, needed := slices.Clone(w.Services), false
		for i := range services {
			s := &services[i]
			key := registry.ServiceKey(s.ID)
			superseded := cmp.Or(node.ForeignToken(key), token) != token
			s.Ended = s.Ended || superseded || node.Nomad.Ended(nomad.AllocationOf(s.ID))
			if node.Knows(key) {
				s.Gone = time.Time{}
			} else if s.Gone.IsZero() {
				s.Gone = now
			}
			mayReturn := !s.Ended && now.Sub(s.Gone) < keepGone && !w.Revoked && (!w.Alive.IsZero() || now.Before(w.Expires))
			needed = needed || s.Gone.IsZero() && !superseded || mayReturn
		}
		switch {
		case !needed:
			table.Delete(token)
		case w.Unasked() && w.Extended:
			w.Services = services
			table.Put(token, node.keepRegistered(w, func(e *registry.Entry) bool {
				return cmp.Or(node.ForeignToken(e.Key), token) == token
			}))
		case !slices.Equal(services, w.Services):
			w.Services = services
			table.Put(token, w)
		}
	}
}
