package undo

import (
	"context"
	"errors"
	"fmt"
	"time"

	"regkeep/reconcile/guard"
	"regkeep/reconcile/internal/apply"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/wait"
)

// register gives TTL checks their last status. The others are critical until they are probed.
func (u Undo) register(ctx context.Context, d intent.Deleted, unit *registry.Unit, rows *registry.View, at place) (Outcome, error) {
	var err error
	token := at.token
	if !unit.Head.Maintenance {
		raced, err := apply.NewGuard(u.Consul, u.Daemon.Mirror, u.Self, token, u.Cleanup).Create(ctx, unit)
		if raced && err == nil || errors.Is(err, guard.ErrChanged) {
			return Outcome{Result: Exists, Detail: "its owner registered it meanwhile"}, nil
		} else if err != nil {
			return Outcome{}, err
		}
	}
	// Maintenance mode comes first, so that nothing is served before it.
	for _, e := range unit.Entries() {
		if e.Maintenance {
			err = errors.Join(err, u.Consul.Maintain(ctx, token, e))
		}
	}
	if err != nil {
		return Outcome{}, fmt.Errorf("it is registered with its checks critical, but without its maintenance mode; set that with consul maint: %w", err)
	}
	for _, e := range unit.Entries() {
		if row := rows.Check(e.ID); err == nil && e.TTL > 0 && row != nil {
			err = u.Consul.UpdateTTL(ctx, token, e.ID, row.Status, row.Output())
		}
	}
	if err != nil {
		return Outcome{}, err
	}
	detail := fmt.Sprintf("it is on the token %q", at.role)
	if nomad.Owns(unit.Head.Owner()) {
		detail += "; a running Nomad client removes it within 30 s, unless its allocation lives"
	}
	return Outcome{Result: AtAgent, Detail: detail}, u.awaitRows(ctx, d)
}

// publishWithin is how long the agent gets to write an entry to the catalog. As a rule it
// has done so before it answers the registration.
const publishWithin = 5 * time.Second

// awaitRows is needed since the agent accepts a registration whether or not the servers do.
func (u Undo) awaitRows(ctx context.Context, d intent.Deleted) error {
	for end := time.Now().Add(publishWithin); ; {
		catalog, err := u.Consul.Catalog(ctx, u.Cleanup, d.Node, consul.Consistent)
		switch {
		case err != nil:
			return fmt.Errorf("it is registered at the agent, but the catalog could not be read: %w", err)
		case catalog.Has(d.Key()):
			return nil
		case time.Now().After(end) || !wait.Sleep(ctx, publishWithin/10):
			return errors.New("it is registered at the agent, but has not reached the catalog; see regkeep status")
		}
	}
}
