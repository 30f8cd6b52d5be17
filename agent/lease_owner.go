package agent

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"

	"regkeep/reconcile"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/wait"
)

// refusalLasts is how long an agent may go on refusing a token that the servers
// know: it caches answers for 30 s. After that, the token really lacks agent:read.
const refusalLasts = 40 * time.Second

var errRefused = errors.New("the Consul agent refuses the stored tokens, though the servers know them")

// verifyLeaseOwner makes sure that stored leases are this node's, and not those of the
// machine that this one was cloned from, before any is used or revoked. Only the
// agent knows the node's name, and it tells only a token: so a stored token is
// used for that one read. It is false if ctx ended first.
func (s *session) verifyLeaseOwner(ctx context.Context) bool {
	waits := backoff.NewExponentialBackOff(backoff.WithInitialInterval(500*time.Millisecond),
		backoff.WithMaxInterval(4*time.Second), backoff.WithMaxElapsedTime(0))
	for len(s.store.Tokens()) > 0 {
		self, err := s.awaitName(ctx, waits)
		switch {
		case ctx.Err() != nil:
			return false
		case err != nil:
			s.discardLeases()
			return true
		}
		err = s.store.Bind(self.Owner())
		if strings.EqualFold(s.store.Node(), self.Owner()) {
			return true
		}
		problem := reconcile.Problem{Code: "state", Message: fmt.Sprintf("the stored leases are another node's: %v; let this user write the state directory", err)}
		if !s.pauseFor(ctx, problem, waits) {
			return false
		}
	}
	return true
}

// awaitName asks until the agent answers, or it is clear that no stored token
// works. Meanwhile it renews the leases, which harms nobody if they are a clone's.
func (s *session) awaitName(ctx context.Context, waits backoff.BackOff) (consul.Self, error) {
	var renewer sync.WaitGroup
	defer renewer.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if s.vault != nil {
		renewer.Go(func() { s.vault.RenewStored(ctx) })
	}

	var refusedSince time.Time
	for {
		self, err := s.askName(ctx)
		if !errors.Is(err, errRefused) {
			refusedSince = time.Time{}
		} else if refusedSince.IsZero() {
			refusedSince = time.Now()
		}
		if err == nil || errors.Is(err, tokens.ErrDead) || errors.Is(err, errRefused) && time.Since(refusedSince) > refusalLasts {
			return self, err
		}
		if !s.pauseFor(ctx, reconcile.AgentDown(err), waits) {
			return self, ctx.Err()
		}
	}
}

// pauseFor shows why the session has not started, and waits for the next try.
func (s *session) pauseFor(ctx context.Context, problem reconcile.Problem, waits backoff.BackOff) bool {
	s.beat.Store(new(time.Now()))
	s.publish(reconcile.Report{Problems: []reconcile.Problem{problem}})
	return wait.Sleep(ctx, waits.NextBackOff())
}

// askName tries each stored token, and returns tokens.ErrDead only if the leader
// knows none. After a reboot, an agent that has reached no server denies every
// token, and a server that has not replayed its log knows none.
func (s *session) askName(ctx context.Context) (consul.Self, error) {
	result := tokens.ErrDead
	for _, token := range s.store.Tokens() {
		self, err := s.consul.Self(ctx, token)
		if !errors.Is(err, consul.ErrDenied) && !errors.Is(err, tokens.ErrDead) {
			return self, err
		}
		if err := s.consul.Verify(ctx, token); err == nil {
			result = errRefused
		} else if !errors.Is(err, tokens.ErrDead) {
			return consul.Self{}, err
		}
	}
	return consul.Self{}, result
}

// recordLeaseOwner ties the leases to the node, unless that is done. If the file cannot
// be written the keepers report that, and their next write has the owner.
func (s *session) recordLeaseOwner(self consul.Self) {
	if self.Node != "" && (s.boundTo != self.Owner() || s.store.Node() != self.Owner()) {
		_ = s.store.Bind(self.Owner())
		s.boundTo = self.Owner()
	}
}

// discardLeases forgets tokens that no longer work. Entries may be on them yet,
// so the log is told that they were held; it has its own check for a clone.
func (s *session) discardLeases() {
	if owner := s.store.Node(); owner == s.log.Owner().Node || s.log.Owner().Node == "" {
		for _, token := range s.store.Tokens() {
			s.log.Held.Put(token.Fingerprint(), time.Now())
		}
		if err := s.log.Bind(owner); err == nil {
			_ = s.log.Flush() // the next step retries, and reports
		}
	}
	s.logger.Warn("no stored token can read the agent; starting without them")
	if err := s.store.Discard(); err != nil {
		s.logger.Warn("could not rewrite the leases", "error", err)
	}
}
