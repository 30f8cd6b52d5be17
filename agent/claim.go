package agent

import (
	"context"
	"errors"
	"time"

	"regkeep/reconcile"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/wait"
)

// refusalLasts is how long an agent may go on refusing a token that the servers
// know: it caches answers for 30 s. After that, the token really lacks agent:read.
const refusalLasts = 40 * time.Second

var errRefused = errors.New("the Consul agent refuses the stored tokens, though the servers know them")

// claimLeases makes sure that stored leases are this node's, and not those of the
// machine that this one was cloned from, before any is renewed or revoked. Only
// the agent knows the node's name, and it tells only a token: so a stored token
// is used for that one read. It is false if ctx ended first.
func (s *session) claimLeases(ctx context.Context) bool {
	var refusedSince time.Time
	for len(s.store.Tokens()) > 0 {
		self, err := s.askName(ctx)
		if !errors.Is(err, errRefused) {
			refusedSince = time.Time{}
		} else if refusedSince.IsZero() {
			refusedSince = time.Now()
		}
		switch {
		case err == nil:
			s.bindLeases(self)
			return true
		case errors.Is(err, tokens.ErrDead), errors.Is(err, errRefused) && time.Since(refusedSince) > refusalLasts:
			s.discardLeases()
			return true
		}
		s.beat.Store(new(time.Now()))
		s.publish(reconcile.Report{Problems: []reconcile.Problem{reconcile.AgentDown(err)}}, time.Now())
		if !wait.Sleep(ctx, time.Second) {
			return false
		}
	}
	return true
}

// askName tries each stored token, and returns tokens.ErrDead only if the leader
// knows none. After a reboot, an agent that has reached no server denies every
// token, and a server that has not replayed its log knows none.
func (s *session) askName(ctx context.Context) (consul.Self, error) {
	verdict := tokens.ErrDead
	for _, token := range s.store.Tokens() {
		self, err := s.consul.Self(ctx, token)
		if !errors.Is(err, consul.ErrDenied) && !errors.Is(err, tokens.ErrDead) {
			return self, err
		}
		if err := s.consul.Verify(ctx, token); err == nil {
			verdict = errRefused
		} else if !errors.Is(err, tokens.ErrDead) {
			return consul.Self{}, err
		}
	}
	return consul.Self{}, verdict
}

func (s *session) bindLeases(self consul.Self) {
	if err := s.store.Bind(self.Owner()); err != nil {
		s.logger.Warn("could not record the owner of the leases", "error", err)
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
			_ = s.log.Flush() // the next pass retries, and reports
		}
	}
	s.logger.Warn("no stored token can read the agent; starting without them")
	if err := s.store.Discard(); err != nil {
		s.logger.Warn("could not rewrite the leases", "error", err)
	}
}
