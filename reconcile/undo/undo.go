// Package undo puts back what was deleted: at the local agent if its definition is known and
// the daemon keeps a token that it may be on, and else in the catalog. It writes nothing whose
// ID is in use again.
package undo

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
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
		rights = append(rights, consul.ReadOn(service.Name))
	}
	lacking, err := u.Consul.Lacks(ctx, u.Cleanup, rights...)
	if err == nil && len(lacking) > 0 {
		return errors.New("the cleanup token cannot see whether it is registered; it needs " + lacking[0].Rule())
	}
	return err
}
