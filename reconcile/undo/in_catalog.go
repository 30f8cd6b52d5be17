package undo

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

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

// rowWriter returns the token for the rows of a service, or with "" for those of the node.
// The catalog stores no token, so the rows get only the write that their own token once made.
func (u Undo) rowWriter(ctx context.Context, d intent.Deleted, service string) (secret.Token, error) {
	if service == "" {
		return u.Cleanup, nil
	}
	return u.RowWriter(ctx, d.Role, service)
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
