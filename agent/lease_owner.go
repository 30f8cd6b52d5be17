package agent

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v4"

	"regkeep/agent/internal/nodename"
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
	errNoReader = errors.New("there is no valid cleanup token to ask the Consul agent its name; " +
		"the other tokens are renewed, and nothing moves until there is one")
)

// leaseOwner says what is known of whose the stored leases are, and so what the keepers may do.
type leaseOwner int

const (
	// ownerUnknown runs no keeper.
	ownerUnknown leaseOwner = iota
	// ownerMisnamed only renews the stored leases, since the settings are for another node.
	ownerMisnamed
	// ownerUnnamed gets tokens with which to ask the agent its name, and hands none on.
	ownerUnnamed
	// ownerPresumed runs provisional keepers, which write their files but set no slot and run no command.
	ownerPresumed
	ownerVerified
)

// setOwner starts, restarts or stops the keepers.
func (d *daemon) setOwner(owner leaseOwner) error {
	d.changing.Lock()
	defer d.changing.Unlock()
	old := d.inForce.Load()
	if owner == old.owner {
		return nil
	}
	kept := *old
	if old.owner == ownerUnknown {
		kept.issuers = tokens.Issuers{} // they may have taken up a login that has been set aside
	}
	next, err := d.build(old.settings, owner, kept)
	if err == nil {
		d.replace(old, next)
	}
	return err
}

// verifyLeaseOwner makes sure that stored leases are this node's, and not those of the
// machine that this one was cloned from, before any is used or revoked. Only the
// agent knows the node's name, and it tells only a token: so a stored token is
// used for that one read. It returns nil also if ctx ended first.
func (d *daemon) verifyLeaseOwner(ctx context.Context) error {
	if d.inForce.Load().owner == ownerVerified {
		return nil
	}
	if err := d.confirmNodeName(ctx); err != nil || ctx.Err() != nil {
		return err
	}
	waits := newAskingPace()
	for len(d.store.Tokens()) > 0 {
		self, err := d.awaitName(ctx, waits)
		if ctx.Err() != nil {
			return nil
		}
		if owner := d.store.Node(); err == nil && (owner == "" || strings.EqualFold(owner, self.Owner())) {
			_ = d.store.Bind(self.Owner()) // the keepers report a file that cannot be written
			break
		}
		if err != nil && !noTokenWorks(err) {
			return err
		}
		// No keeper may run while the leases are set aside.
		if err := d.setOwner(ownerUnknown); err != nil {
			return err
		}
		if err != nil {
			d.discardLeases()
			if err := d.confirmNodeName(ctx); err != nil || ctx.Err() != nil { // the agent may have been renamed
				return err
			}
			break
		}
		err = d.store.Bind(self.Owner())
		if strings.EqualFold(d.store.Node(), self.Owner()) {
			break
		}
		why := problem.New(problem.State,
			"the stored leases are another node's: %v; let this user write the state directory", err)
		if !d.pauseFor(ctx, why, waits.NextBackOff()) {
			return nil
		}
	}
	return d.setOwner(ownerVerified)
}

func newAskingPace() backoff.BackOff {
	return backoff.NewExponentialBackOff(backoff.WithInitialInterval(500*time.Millisecond),
		backoff.WithMaxInterval(4*time.Second), backoff.WithMaxElapsedTime(0))
}

func noTokenWorks(err error) bool {
	return errors.Is(err, secret.ErrDead) || errors.Is(err, errRefused)
}

// awaitName asks until the agent answers, or it is clear that no stored token works.
// Meanwhile provisional keepers renew the leases and replace those that end, which harms
// nobody if they are a clone's. The agent may need one of the new ones to start at all.
func (d *daemon) awaitName(ctx context.Context, waits backoff.BackOff) (consul.Self, error) {
	var refusedSince time.Time
	for {
		self, err := d.askName(ctx)
		if !errors.Is(err, errRefused) {
			refusedSince = time.Time{}
		} else if refusedSince.IsZero() {
			refusedSince = time.Now()
		}
		refusedForGood := errors.Is(err, errRefused) && time.Since(refusedSince) > refusalLasts
		if err == nil || errors.Is(err, secret.ErrDead) || refusedForGood {
			return self, err
		}
		if err := d.setOwner(ownerPresumed); err != nil {
			return self, err
		}
		if errors.Is(err, secret.ErrNoAnswer) {
			waits.Reset() // no server is asked, and the node is unprotected from the moment that the agent is back
		}
		why := report.AgentDown(err)
		if errors.Is(err, errNoReader) {
			why.Message = err.Error()
		}
		if !d.pauseFor(ctx, why, waits.NextBackOff()) {
			return self, ctx.Err()
		}
	}
}

// pauseFor shows why the controller has not started, and waits for the next try.
func (d *daemon) pauseFor(ctx context.Context, why problem.Problem, pause time.Duration) bool {
	d.beat.Store(new(time.Now()))
	d.publish(reconcile.Report{Problems: d.servers.explain(ctx, d.consul(), []problem.Problem{why})})
	return wait.Sleep(ctx, pause)
}

// askName tries each stored token, and returns secret.ErrDead only if the leader
// knows none. After a reboot, an agent that has reached no server denies every
// token, and a server that has not replayed its log knows none.
func (d *daemon) askName(ctx context.Context) (consul.Self, error) {
	result := secret.ErrDead
	// The others may have no right to ask.
	readers := slices.Concat(d.store.TokensOf(registry.RegistrationRole), d.store.TokensOf(d.settings().CleanupToken()))
	tried := map[secret.Token]bool{}
	for _, token := range append(readers, d.store.Tokens()...) {
		if tried[token] {
			continue
		}
		tried[token] = true
		self, err := d.consul().Self(ctx, token)
		if !nodename.IsRefusal(err) {
			return self, err
		}
		switch err := d.consul().Verify(ctx, token); {
		case errors.Is(err, secret.ErrDead):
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
func (l *loop) recordLeaseOwner(self consul.Self, addr string) {
	if self.Node == "" {
		return
	}
	l.boundAt = addr
	if l.boundTo != self.Owner() || l.store.Node() != self.Owner() {
		l.agentName.Store(new(self.Node))
		_ = l.store.Bind(self.Owner())
		l.boundTo = self.Owner()
	}
}

// discardLeases forgets tokens that no longer work. Entries may be on them yet,
// so the log is told that they were held; it has its own check for a clone.
func (d *daemon) discardLeases() {
	if owner := d.store.Node(); owner == d.log.Owner().Node || d.log.Owner().Node == "" {
		for _, role := range slices.DeleteFunc(d.store.Roles(), isCleanup) {
			for _, token := range d.store.TokensOf(role) {
				d.log.Hold(token.Fingerprint(), role)
			}
		}
		if err := d.log.Bind(owner); err == nil {
			_ = d.log.Flush() // the next step retries, and reports
		}
	}
	d.logger.Warn("no stored token can read the agent; starting without them")
	if err := d.store.Discard(); err != nil {
		d.logger.Warn("could not rewrite the leases", "error", err)
	}
}

func isCleanup(role string) bool { return role == registry.CleanupRole }
