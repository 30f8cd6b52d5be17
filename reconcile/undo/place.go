package undo

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/registry/rights"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
)

// place says whether an entry goes back to the agent, and on which token.
type place struct {
	atAgent bool
	role    string
	token   secret.Token
	// refusal is why an entry whose definition is known goes only to the catalog.
	refusal error
}

const chooseAName = "have its owner register it, or run undo again with -to and the name of a token"

// placeFor decides where a record goes. unit is nil if the local agent did not hold it.
func (u Undo) placeFor(ctx context.Context, d intent.Deleted, unit *registry.Unit, rows *registry.View) (place, error) {
	if unit == nil {
		return place{}, nil
	}
	c := u.choiceFor(d, unit, rows)
	if u.Daemon != nil && u.To != "" && !c.policy.Has(c.role) {
		return place{}, fmt.Errorf("-to: the daemon has no token %q that entries can be on; regkeep status -all lists its tokens", u.To)
	}
	switch err := c.check(u.Daemon != nil); {
	case errors.Is(err, rights.ErrWithdrawn): // not even its rows are published
		return place{}, fmt.Errorf("%w; have its owner register it under another token", err)
	case errors.Is(err, rights.ErrBorrowed):
		return place{refusal: fmt.Errorf("%w; have its owner register it, or run undo again while the daemon runs", err)}, nil
	case err != nil:
		return place{refusal: fmt.Errorf("%w; %s", err, chooseAName)}, nil
	case !c.policy.Has(c.role):
		return place{refusal: fmt.Errorf("the settings have no token %q; %s", c.role, chooseAName)}, nil
	case u.Daemon.Mirror == nil:
		return place{refusal: errors.New("the daemon cannot read the agent's data directory; see regkeep status")}, nil
	}
	if rival, err := u.rivalOf(ctx, c); err != nil {
		return place{}, err
	} else if rival != "" {
		return place{refusal: fmt.Errorf("its record does not say whether it was on %q or %q; %s", c.role, rival, chooseAName)}, nil
	}
	token, err := u.Daemon.Token(ctx, c.role)
	return place{atAgent: true, role: c.role, token: token}, err
}

// choice is the name that a unit would go back on, with the facts that the rule on lending needs.
type choice struct {
	policy scope.Policy
	self   consul.Self
	unit   *registry.Unit
	role   string
	// names has the name that each part was on, or "" for someone else's token.
	names map[registry.Key]string
	// write is the right that the unit's registration took.
	write consul.Right
	// granted is set if the operator has named the role, and adopted if the role takes the
	// unit's parts off other people's tokens.
	granted, adopted bool
	// withdrawn is set if a part was on a token that has been given up as leaked.
	withdrawn bool
	// guessed is set if the role is only the default for a record that does not name its token.
	guessed bool
}

func (u Undo) choiceFor(d intent.Deleted, unit *registry.Unit, rows *registry.View) choice {
	c := choice{self: u.Self, unit: unit, names: map[registry.Key]string{}, granted: u.To != ""}
	if u.Daemon != nil {
		c.policy = u.Daemon.Policy
	}
	service := unit.Head.Name
	if unit.Head.Kind == registry.KindCheck {
		service = node.ServiceName(rows, unit.Head.Key)
	}
	c.write = consul.RightToWrite(service, d.Node)

	tokens := map[registry.Key]secret.Fingerprint{}
	for _, file := range d.Files {
		e, _ := registry.ParseEntry(file.Kind, file.Definition) // unitOf has parsed it before
		if file.Token != nil {
			tokens[e.Key] = *file.Token
			c.withdrawn = c.withdrawn || u.Daemon != nil && !u.Daemon.Withdrawn[*file.Token].At.IsZero()
			c.names[e.Key] = cmp.Or(file.Role, c.policy.Held[*file.Token].Role)
		}
		if c.names[e.Key] == "" && d.Kind == intent.Undeclared {
			c.names[e.Key] = d.Role
		}
	}
	assignment := c.policy.AssignBy(unit, func(e *registry.Entry) secret.Fingerprint { return tokens[e.Key] })
	own := c.names[unit.Head.Key]
	_, tokenKnown := tokens[unit.Head.Key]
	switch {
	case c.granted:
		c.role = u.To
		if role := rolename.OfService(u.To, cmp.Or(unit.Head.OwnerName(), service)); c.policy.OnDemand(role) {
			c.role = role
		}
	case own != "":
		c.role, c.adopted = own, true
	case tokenKnown:
		c.role, c.adopted = assignment.Role, assignment.Whole
	default:
		c.role, c.adopted = cmp.Or(d.Role, assignment.Role), true
		c.guessed = c.role == registry.RegistrationRole
	}
	return c
}

// check asks the rule on lending about each part, since one registration puts them all on one token.
func (c choice) check(lasting bool) error {
	if token := c.policy.Token(c.role); token != nil && token.IsZero() {
		return nil // with ACLs off there is no token to lend
	}
	for _, e := range c.unit.Entries() {
		loan := rights.Loan{
			Party:  rights.Party{Name: c.names[e.Key], Had: []consul.Right{c.write}, Withdrawn: c.withdrawn},
			Lender: rights.Lender{Name: c.role, Lasting: lasting}, Stored: true,
		}
		if c.granted {
			loan.Party.Granted = []string{c.role}
		}
		// Maintenance mode is set by operators, whose token is not that of the service.
		if c.adopted && (loan.Party.Name == "" || e.Maintenance) {
			loan.Uses = append(tokenhealth.ReadsOf(e, c.self), c.write)
		}
		switch err := rights.Check(loan); {
		case errors.Is(err, rights.ErrBorrowed), errors.Is(err, rights.ErrWithdrawn):
			return err
		case err != nil:
			return fmt.Errorf("%s is not known to have been on the token %q, and %w", e.Key, c.role, err)
		}
	}
	return nil
}

// rivalOf returns another name that an entry may have been on, if its role is only a guess.
func (u Undo) rivalOf(ctx context.Context, c choice) (string, error) {
	for _, name := range c.policy.Names {
		if !c.guessed || name.Role == c.role || name.Current == nil {
			continue
		}
		if lacking, err := u.Consul.Lacks(ctx, *name.Current, c.write); err != nil || len(lacking) == 0 {
			return name.Role, err
		}
	}
	return "", nil
}
