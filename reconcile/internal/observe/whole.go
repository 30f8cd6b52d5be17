package observe

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// selfFor is how long the agent's description of itself is trusted.
const selfFor = 10 * time.Second

// Tokens are the tokens to read with. Each is nil while there is no valid one.
type Tokens struct{ Registration, Cleanup *secret.Token }

// List returns the valid ones.
func (t Tokens) List() (list []secret.Token) {
	for _, token := range []*secret.Token{t.Registration, t.Cleanup} {
		if token != nil {
			list = append(list, *token)
		}
	}
	return list
}

// Result is the outcome of a reading of the whole node.
type Result struct {
	// Seen is nil if the agent could not be read.
	Seen     *node.Observation
	Problems []problem.Problem
	// Err is why the agent was not read, if the data directory is to blame.
	Err error
	// AgentStopped is set if nothing listens at the agent's address.
	AgentStopped bool
	// Dead lists those of the tokens that Consul called dead.
	Dead []secret.Token
	// Retry, if not zero, is when another reading may show more.
	Retry time.Time
}

func (r *Result) problem(code problem.Code, err error) {
	r.Problems = append(r.Problems, problem.Problem{Code: code, Message: err.Error()})
}

func (r *Result) agentDown(err error) {
	r.Problems, r.AgentStopped = append(r.Problems, report.AgentDown(err)), consul.NotListening(err)
}

type candidate struct {
	role  string
	token secret.Token
}

// candidates puts the cleanup token first: it is meant to read everything.
func (o *Observer) candidates(tokens Tokens) (list []candidate) {
	registration, cleanup := tokens.Registration, tokens.Cleanup
	if cleanup != nil && (registration == nil || *registration != *cleanup) {
		list = append(list, candidate{registry.CleanupRole, *cleanup})
	}
	if registration != nil {
		list = append(list, candidate{registry.RegistrationRole, *registration})
		if !registration.IsZero() && *registration == o.preferred {
			slices.Reverse(list)
		}
	}
	return list
}

// Whole reads the whole node, with the first token that can. Queries that it starts
// run until ctx ends or the Observer is closed.
func (o *Observer) Whole(ctx context.Context, tokens Tokens, consistent bool) (result Result) {
	defer func() {
		if result.Seen == nil {
			o.selfRead = time.Time{}
		}
	}()
	candidates := o.candidates(tokens)
	for _, c := range candidates {
		switch err := o.readAs(ctx, c.token, consistent, &result); {
		case err == nil:
			o.token = c.token
			o.checkReadAccess(ctx, c.role, tokens.Registration, &result)
			return result
		case errors.Is(err, secret.ErrDead):
			result.Dead = append(result.Dead, c.token)
		case errors.Is(err, consul.ErrDenied):
			result.problem(problem.Permission, report.Needs(err, c.role, report.Rule("agent_prefix", "", "read")))
			if c.token.IsZero() {
				result.problem(problem.Permission, errors.New("no token was given; set -token-file, -vault-creds or CONSUL_HTTP_TOKEN"))
			}
		case errors.Is(err, errDataDir):
			result.Err = err
			result.problem(problem.DataDir, err)
			return result
		default:
			result.agentDown(err)
			return result
		}
	}
	// No token may be valid because no agent is there to verify one.
	if len(candidates) == 0 {
		if _, err := o.Consul.NotPassing(ctx, secret.Token{}); err != nil && !errors.Is(err, secret.ErrDead) {
			result.agentDown(err)
		}
	}
	return result
}

func (o *Observer) readAs(ctx context.Context, token secret.Token, consistent bool, result *Result) error {
	if err := o.identify(ctx, token); err != nil {
		return err
	}
	switch {
	case o.catalog == nil:
		o.catalog, o.serverErr = o.Consul.Watch(ctx, token, o.self, o.Wake), nil
	case o.catalog.Use(token):
		consistent, o.serverRetry = true, time.Time{}
	}
	if o.Nomad != nil && o.allocations == nil {
		o.allocations = o.Nomad.Watch(ctx, o.self.Node, o.self.Datacenter, func() {
			o.nomadNews.Store(true)
			o.Wake()
		})
	}
	seen := &node.Observation{Node: o.self.Node}
	switch err := o.readCatalog(ctx, token, consistent, seen); {
	case errors.Is(err, secret.ErrDead):
		return err
	case errors.Is(err, consul.ErrBlocked):
		result.problem(problem.ConsulAgent, err)
	case consul.NotListening(err): // the agent was down at the last try
		result.Problems = append(result.Problems, report.AgentDown(err))
	case err != nil:
		result.problem(problem.ConsulServers, fmt.Errorf("%w; nothing is deleted or repaired until the Consul servers answer", err))
	}
	if o.serverErr != nil {
		result.Retry = o.serverRetry
	}
	if membership := node.MembershipIn(seen.Catalog); membership.Listed && membership.ID != o.self.NodeID {
		o.selfRead = time.Time{} // the agent may have come back with a new ID
	}
	if err := o.reader.Read(ctx, token, o.self, seen); err != nil {
		return err
	}
	if seen.Catalog != nil {
		seen.Nomad = o.Allocations(seen.Allocations())
	}
	result.Seen = seen
	return nil
}

// identify learns which agent this is, and checks that the data directory is its own.
func (o *Observer) identify(ctx context.Context, token secret.Token) error {
	if time.Since(o.selfRead) < selfFor && token == o.selfToken {
		return nil
	}
	self, err := o.Consul.Self(ctx, token)
	if err != nil {
		return err
	}
	if o.DataDir.Path != "" {
		if err := o.DataDir.BelongsTo(self.NodeID, self.DataDir); err != nil {
			return fmt.Errorf("%w: %w", errDataDir, err)
		}
	}
	if self.Owner() != o.self.Owner() {
		o.Close()
	}
	o.self, o.selfRead, o.selfToken = self, time.Now(), token
	return nil
}

// readCatalog takes the watch's copy if that will do. Before the watch's first
// answer it gives neither a catalog nor an error.
func (o *Observer) readCatalog(ctx context.Context, token secret.Token, consistent bool, seen *node.Observation) error {
	if o.serverErr != nil && time.Now().Before(o.serverRetry) {
		return o.serverErr
	}
	catalog, err := o.catalog.Latest()
	switch {
	case consistent || o.serverErr != nil:
		catalog, err = o.catalog.Refresh(ctx)
		o.serverErr = err
	case err != nil:
		return err // the watch retries by itself
	case o.catalog.Behind():
		catalog, err = o.Consul.Catalog(ctx, token, seen.Node, consul.Stale)
		o.serverErr = err
	}
	if err != nil {
		o.serverRetry = time.Now().Add(o.pauses.NextBackOff())
		return err
	}
	o.pauses.Reset()
	seen.Catalog = catalog
	return nil
}

// checkReadAccess reports a reading token that cannot see a service that has a file,
// and turns to the registration token if that one sees more.
func (o *Observer) checkReadAccess(ctx context.Context, role string, registration *secret.Token, result *Result) {
	local := result.Seen.Local
	unlisted := local.UnlistedServices()
	if len(unlisted) == 0 {
		if role == registry.RegistrationRole && !o.token.IsZero() && o.token == o.preferred {
			result.problem(problem.Permission, errors.New("the cleanup token cannot read every service, so the registration token reads instead; it needs "+
				report.Rule("service_prefix", "", "read")))
		}
		return
	}
	_, err := o.Consul.Holds(ctx, o.token, slices.Min(unlisted))
	if !errors.Is(err, consul.ErrDenied) {
		return
	}
	result.problem(problem.Permission, report.Needs(err, role, report.Rule("service_prefix", "", "read")))
	if role == registry.CleanupRole && registration != nil && *registration != o.preferred {
		if view, err := o.Consul.AgentView(ctx, *registration); err == nil && len(view.Services) > len(local.Agent.Services) {
			o.preferred, result.Retry = *registration, time.Now()
		}
	}
}
