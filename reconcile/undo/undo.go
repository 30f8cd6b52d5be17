// Package undo puts back what was deleted: at the local agent if its definition is known and
// the daemon keeps a token that it may be on, and else in the catalog. It writes nothing whose
// ID is in use again.
package undo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"regkeep/reconcile/guard"
	"regkeep/reconcile/internal/apply"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// Result is what became of one record.
type Result string

// The results.
const (
	AtAgent   Result = "agent"   // registered at the agent
	InCatalog Result = "catalog" // written to the catalog alone
	Exists    Result = "exists"  // its ID is in use, and nothing was written
	Failed    Result = "failed"
)

// Outcome describes one record, and what became of it.
type Outcome struct {
	Node      string `json:"node"`
	ServiceID string `json:"service_id"`
	CheckID   string `json:"check_id"`
	Result    Result `json:"result"`
	Detail    string `json:"detail,omitempty"`
	// Transient is set if it is in the catalog, but no agent is known to hold it, so that Consul removes it again.
	Transient bool `json:"transient"`
}

// Undo has what is needed to put entries back.
type Undo struct {
	Consul *consul.Client
	Self   consul.Self // zero if the agent would not say
	// Cleanup reads, and writes what belongs to a node.
	Cleanup secret.Token
	// RowWriter returns a token that may write a service's rows to the catalog. The role may be empty.
	RowWriter func(ctx context.Context, role, service string) (secret.Token, error)
	// Spare keeps the local daemon from deleting entries again. It is called before they are written.
	Spare func(context.Context, []registry.Key) error
	// Daemon is nil in a command that has only borrowed its tokens.
	Daemon *Daemon
	// To is the name that the operator has chosen for what is registered at the agent, or "".
	To string
}

// Daemon is what registering at the agent takes.
type Daemon struct {
	Policy scope.Policy
	Mirror *datadir.Mirror // nil if the agent's data directory cannot be read
	// Withdrawn lists the tokens that an operator has given up as leaked.
	Withdrawn map[secret.Fingerprint]intent.Withdrawal
	// Token returns the current token of a name.
	Token func(ctx context.Context, role string) (secret.Token, error)
	// Turn is held by each step of the controller, which would take an entry that is
	// half-way back for drift, or for an owner who has returned during its delete.
	Turn sync.Locker
}

// PutBack is safe to repeat.
func (u Undo) PutBack(ctx context.Context, d intent.Deleted) Outcome {
	out, err := u.putBack(ctx, d)
	if err != nil {
		out = Outcome{Result: Failed, Detail: err.Error()}
	}
	out.Node, out.ServiceID, out.CheckID = d.Node, d.ServiceID, d.CheckID
	return out
}

func (u Undo) putBack(ctx context.Context, d intent.Deleted) (Outcome, error) {
	rows, err := rowsOf(d)
	if err != nil {
		return Outcome{}, err
	}
	local := strings.EqualFold(d.Node, u.Self.Node)
	var unit *registry.Unit
	if local && d.Key() != (registry.Key{}) {
		unit = unitOf(d, u.Self.MarksSidecars())
	}
	place, err := u.placeFor(ctx, d, unit, rows)
	if err != nil {
		return Outcome{}, err
	}
	if u.Daemon != nil {
		u.Daemon.Turn.Lock()
		defer u.Daemon.Turn.Unlock()
	}
	catalog, err := u.Consul.Catalog(ctx, u.Cleanup, d.Node, consul.Consistent)
	switch {
	case err != nil:
		return Outcome{}, err
	case d.Key() == registry.Key{}:
		return u.putBackNode(ctx, d, rows, catalog)
	case catalog.Node == nil:
		return Outcome{}, errors.New("its node is not in this datacenter's catalog, or the token lacks " +
			report.Rule("node", d.Node, "read"))
	}
	keys := node.KeysOf(rows)
	if unit != nil {
		for _, e := range unit.Entries() {
			keys = append(keys, e.Key)
		}
	}
	if local {
		agent, err := u.Consul.AgentView(ctx, u.Cleanup)
		if err != nil {
			return Outcome{}, err
		}
		if agent.Has(d.Key()) {
			detail := d.Key().String() + " is registered, so nothing was written"
			return Outcome{Result: Exists, Detail: detail}, u.awaitRows(ctx, d)
		}
		if i := slices.IndexFunc(keys, agent.Has); i >= 0 {
			return Outcome{}, partTaken(keys[i])
		}
	}
	warning := removalWarning(d, catalog, local, place.refusal)
	// The rows of an earlier undo do not keep the entry from the agent.
	resumes := place.atAgent && sameRows(rows, catalog.View)
	if i := slices.IndexFunc(keys, catalog.Has); i >= 0 && !resumes {
		if !catalog.Has(d.Key()) {
			return Outcome{}, partTaken(keys[i])
		}
		detail := d.Key().String() + " is in the catalog, so nothing was written"
		return Outcome{Result: Exists, Detail: strings.TrimSuffix(detail+"; "+warning, "; "), Transient: warning != ""}, nil
	}
	if err := u.checkReads(ctx, d, rows); err != nil {
		return Outcome{}, err
	}
	if local {
		if err := u.Spare(ctx, keys); err != nil {
			return Outcome{}, err
		}
	}
	if place.atAgent {
		return u.register(ctx, d, unit, rows, place)
	}
	return Outcome{Result: InCatalog, Detail: warning, Transient: warning != ""}, u.writeRows(ctx, d, rows)
}

// partTaken is the error for an entry that is still missing, while the ID of its check or sidecar is in use.
func partTaken(part registry.Key) error {
	return fmt.Errorf("it is not back, since the ID of its %s is in use; have its owner register it, "+
		"or remove that one and run undo again", part)
}

// checkReads makes sure that what seemed absent was not hidden from the token.
func (u Undo) checkReads(ctx context.Context, d intent.Deleted, rows *registry.View) error {
	rights := []consul.Right{{Resource: "node", Segment: d.Node, Access: "read"}}
	for _, service := range rows.Services {
		rights = append(rights, consul.Right{Resource: "service", Segment: service.Name, Access: "read"})
	}
	lacking, err := u.Consul.Lacks(ctx, u.Cleanup, rights...)
	if err == nil && len(lacking) > 0 {
		return errors.New("the cleanup token cannot see whether it is registered; it needs " + lacking[0].Rule())
	}
	return err
}

// rowWriter returns the token for the rows of a service, or with "" for those of the node.
// The catalog stores no token, so the rows get only the write that their own token once made.
func (u Undo) rowWriter(ctx context.Context, d intent.Deleted, service string) (secret.Token, error) {
	if service == "" {
		return u.Cleanup, nil
	}
	return u.RowWriter(ctx, d.Role, service)
}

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

// writeRows writes each service with its checks, and then the checks that are left.
func (u Undo) writeRows(ctx context.Context, d intent.Deleted, rows *registry.View) error {
	for _, service := range rows.Services {
		token, err := u.rowWriter(ctx, d, service.Name)
		if err == nil {
			err = u.Consul.Repair(ctx, token, d.Node, service.CatalogForm(nil), rawOf(rows.ChecksOf(service.ID)))
		}
		if err != nil {
			return report.Needs(err, cmp.Or(d.Role, registry.RegistrationRole), report.WriteRule(service.Name, d.Node))
		}
	}
	if check := rows.Check(d.CheckID); d.CheckID != "" {
		token, err := u.rowWriter(ctx, d, check.ServiceName)
		if err != nil {
			return err
		}
		return u.Consul.Repair(ctx, token, d.Node, nil, rawOf([]*registry.Check{check}))
	}
	return nil
}

// removalWarning is "" for a node without an agent, whose rows stay. refusal is why an entry
// whose definition is known does not go to the local agent, or nil.
func removalWarning(d intent.Deleted, catalog *registry.Catalog, local bool, refusal error) string {
	switch {
	case catalog.Serf() == "":
		return ""
	case local && refusal != nil:
		return "the agent does not hold it, so its next full sync removes it again: " + refusal.Error()
	case local:
		return "the agent does not hold it, so its next full sync removes it again; have its owner register it"
	}
	return fmt.Sprintf("unless the agent of %s holds it, that agent's next full sync or a regkeep daemon there removes it again; have its owner register it", d.Node)
}

// putBackNode writes the node with its failed serfHealth first, so that its services get no traffic.
func (u Undo) putBackNode(ctx context.Context, d intent.Deleted, rows *registry.View, catalog *registry.Catalog) (Outcome, error) {
	if catalog.Node != nil && catalog.Serf() != registry.Critical {
		return Outcome{Result: Exists, Detail: "the node is back, so nothing was written"}, nil
	}
	const warning = "the servers remove the node again once its agent is no longer a member"
	if err := u.checkReads(ctx, d, rows); err != nil {
		return Outcome{}, err
	}
	if catalog.Node == nil {
		if err := u.Consul.RegisterNode(ctx, u.Cleanup, d.Row, rawOf(rows.ChecksOf(""))); err != nil {
			return Outcome{}, report.Needs(err, registry.CleanupRole, report.Rule("node", d.Node, "write"))
		}
	}
	missing := slices.DeleteFunc(slices.Clone(rows.Services), func(s *registry.Service) bool { return catalog.Service(s.ID) != nil })
	if catalog.Node != nil && len(missing) == 0 {
		detail := "the node is in the catalog, so nothing was written; " + warning
		return Outcome{Result: Exists, Detail: detail, Transient: true}, nil
	}
	err := u.writeRows(ctx, d, registry.NewView(missing, rows.Checks))
	return Outcome{Result: InCatalog, Detail: warning, Transient: true}, err
}
