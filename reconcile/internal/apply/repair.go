package apply

import (
	"context"
	"encoding/json"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// WriteRows writes the agent's view of one service's entries, or of one
// node-level check, to the catalog.
func WriteRows(ctx context.Context, client *consul.Client, role string, token secret.Token, seen *node.Observation, keys []registry.Key) error {
	if !seen.FromLeader() {
		return node.ErrStale
	}
	agent := seen.Local.Agent
	var service json.RawMessage
	var checks []json.RawMessage
	for _, key := range keys {
		if key.Kind == registry.KindService {
			service = agent.Service(key.ID).CatalogForm(seen.Catalog.Service(key.ID))
		} else {
			checks = append(checks, agent.Check(key.ID).Raw)
		}
	}
	err := client.Repair(ctx, token, seen.Node, service, checks)
	return report.Needs(err, role, report.WriteRule(node.ServiceName(agent, keys[0]), seen.Node))
}

// writeRow writes the check's row that a step carries, and nothing of the agent's view.
func writeRow(ctx context.Context, client *consul.Client, seen *node.Observation, s plan.Step) error {
	if !seen.FromLeader() {
		return node.ErrStale
	}
	err := client.Repair(ctx, s.Token, seen.Node, nil, []json.RawMessage{s.Row.Raw})
	return report.Needs(err, s.Role, report.WriteRule(s.Row.ServiceName, seen.Node))
}
