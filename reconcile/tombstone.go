package reconcile

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"regkeep/reconcile/guard"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

// newGuard makes a guard that writes under one token and reads under another.
func newGuard(client *consul.Client, mirror *datadir.Mirror, self consul.Self, write, read secret.Token) *guard.Guard {
	return &guard.Guard{
		Agent: client, Mirror: mirror, Token: write, MarksSidecars: self.MarksSidecars(), Echoes: self.CentralConfig,
		Status: func(ctx context.Context, checkID string) (string, error) {
			failing, err := client.NotPassing(ctx, read)
			return cmp.Or(failing[checkID].Status, registry.Passing), err
		},
	}
}

// inUse reports whether the catalog has any of a tombstone's IDs. Clearing it
// would delete those rows, with no evidence and past every limit on deletes.
func inUse(catalog *registry.Catalog, key registry.Key, checkIDs []string) bool {
	return catalog.Has(key) || slices.ContainsFunc(checkIDs, func(id string) bool { return catalog.Check(id) != nil })
}

// clearTombstone makes an agent before Consul 1.15 stop retrying a deregistration
// under a dead token, by registering and deregistering the same IDs under a live
// one. An ID that is in use again has no tombstone, and is left alone.
func clearTombstone(ctx context.Context, client *consul.Client, g *guard.Guard, local *localScene, key registry.Key, checkIDs []string) error {
	checkIDs = slices.DeleteFunc(slices.Clone(checkIDs), func(id string) bool { return local.knows(registry.CheckKey(id)) })
	serviceID := key.ID
	if key.Kind == registry.KindCheck {
		// At node level a critical check would fail every service on the node.
		if serviceID = registry.TombstoneName; len(checkIDs) == 0 {
			return nil
		}
	}
	// Deregistering the ID would take a sidecar along.
	if !registry.Addressable(serviceID) || local.knows(registry.ServiceKey(serviceID)) ||
		local.knows(registry.ServiceKey(registry.SidecarID(serviceID))) {
		return nil
	}
	held, err := client.Holds(ctx, g.Token, serviceID)
	if err == nil && !held {
		_, err = g.Flash(ctx, registry.Tombstone(serviceID, checkIDs))
	}
	if errors.Is(err, guard.ErrChanged) {
		return nil
	}
	return needs(err, "registration", rule("service", registry.TombstoneName, "write"))
}
