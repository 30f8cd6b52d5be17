package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v4"

	"regkeep/reconcile"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// refusalLasts is how long an agent may go on refusing a token that the servers
// know: it caches answers for 30 s. After that, the token really lacks agent:read.
const refusalLasts = 40 * time.Second

var (
	errRefused  = errors.New("the Consul agent refuses the stored tokens, though the servers know them")
	errNoReader = errors.New("there is no valid cleanup token to ask the Consul agent its name; the other tokens are renewed, and nothing moves until there is one")
)

// verifyLeaseOwner makes sure that stored leases are this node's, and not those of the
// machine that this one was cloned from, before any is used or revoked. Only the
// agent knows the node's name, and it tells only a token: so a stored token is
// used for that one read. It returns nil also if ctx ended first.
func (s *session) verifyLeaseOwner(ctx context.Context) error {
	waits := backoff.NewExponentialBackOff(backoff.WithInitialInterval(500*time.Millisecond),
		backoff.WithMaxInterval(4*time.Second), backoff.WithMaxElapsedTime(0))
	for len(s.store.Tokens()) > 0 {
		self, err := s.awaitName(ctx, waits)
		switch {
		case ctx.Err() != nil:
			return nil
		case err != nil:
			s.discardLeases()
			return s.openSources() // the old ones may have taken up the stored login
		}
		owner := s.store.Node()
		err = s.store.Bind(self.Owner())
		switch {
		case owner == "" || strings.EqualFold(owner, self.Owner()):
			return nil
		case strings.EqualFold(s.store.Node(), self.Owner()):
			return s.openSources()
		}
		problem := problem.Problem{Code: problem.State, Message: fmt.Sprintf("the stored leases are another node's: %v; let this user write the state directory", err)}
		if !s.pauseFor(ctx, problem, waits.NextBackOff()) {
			return nil
		}
	}
	return nil
}

// awaitName asks until the agent answers, or it is clear that no stored token works.
// Meanwhile provisional keepers renew the leases and replace those that end, which harms
// nobody if they are a clone's. The agent may need one of the new ones to start at all.
func (s *session) awaitName(ctx context.Context, waits backoff.BackOff) (consul.Self, error) {
	var stopKeepers func()
	defer func() {
		if stopKeepers != nil {
			stopKeepers()
		}
	}()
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
		if stopKeepers == nil {
			stopKeepers = s.startKeepers(ctx, true)
		}
		pause := waits.NextBackOff()
		if errors.Is(err, secret.ErrNoAnswer) {
			waits.Reset() // no server is asked, and the node is unprotected from the moment that the agent is back
		}
		problem := report.AgentDown(err)
		if errors.Is(err, errNoReader) {
			problem.Message = err.Error()
		}
		if !s.pauseFor(ctx, problem, pause) {
			return self, ctx.Err()
		}
	}
}

// pauseFor shows why the session has not started, and waits for the next try.
func (s *session) pauseFor(ctx context.Context, why problem.Problem, pause time.Duration) bool {
	s.beat.Store(new(time.Now()))
	s.publish(reconcile.Report{Problems: s.reports.servers.explain(ctx, s.consul, []problem.Problem{why})})
	return wait.Sleep(ctx, pause)
}

// askName tries each stored token, and returns tokens.ErrDead only if the leader
// knows none. After a reboot, an agent that has reached no server denies every
// token, and a server that has not replayed its log knows none.
func (s *session) askName(ctx context.Context) (consul.Self, error) {
	result := tokens.ErrDead
	// The others may have no right to ask.
	readers := slices.Concat(s.store.TokensOf(registry.RegistrationRole), s.store.TokensOf(s.settings.CleanupToken()))
	tried := map[secret.Token]bool{}
	for _, token := range append(readers, s.store.Tokens()...) {
		if tried[token] {
			continue
		}
		tried[token] = true
		self, err := s.consul.Self(ctx, token)
		if !errors.Is(err, consul.ErrDenied) && !errors.Is(err, tokens.ErrDead) {
			return self, err
		}
		switch err := s.consul.Verify(ctx, token); {
		case errors.Is(err, tokens.ErrDead):
		case err != nil:
			return consul.Self{}, err
		case slices.Contains(readers, token):
			result = errRefused
		case !errors.Is(result, errRefused):
			result = errNoReader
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
		for _, role := range slices.DeleteFunc(s.store.Roles(), func(role string) bool { return role == registry.CleanupRole }) {
			for _, token := range s.store.TokensOf(role) {
				s.log.Hold(token.Fingerprint(), role)
			}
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
