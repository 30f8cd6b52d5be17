package observe

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
)

// mostByID is the number of services above which two filtered lists are quicker.
const mostByID = 16

var errWholeOnly = errors.New("only the whole node can be read")

// Select names units to Consul.
func Select(units []registry.Key) (some consul.Selection) {
	for _, unit := range units {
		if unit.Kind == registry.KindService {
			some.Services = append(some.Services, unit.ID)
		} else {
			some.Checks = append(some.Checks, unit.ID)
		}
	}
	return some
}

// Some reads a few units, with the token of the last whole reading. After an error the
// caller should read the whole node, which says what is wrong.
func (o *Observer) Some(ctx context.Context, cache *node.Cache, units map[registry.Key]bool, consistent bool) (*node.Observation, error) {
	keys := slices.Collect(maps.Keys(units))
	some := Select(keys)
	if !some.Fits() || o.Mirror == nil {
		return nil, errWholeOnly
	}
	seen := &node.Observation{Node: o.self.Node, Only: units}
	catalog, err := o.catalogOf(ctx, some, seen, consistent)
	if err != nil {
		return nil, err
	}
	agent, err := o.agentOf(ctx, cache, keys, catalog, consistent)
	if err != nil {
		return nil, err
	}
	seen.Catalog, seen.Local = catalog, &node.Local{NodeID: o.self.NodeID, Agent: agent}
	contents, err := o.Mirror.ReadSome(datadir.Selection{Units: keys})
	if err != nil {
		return nil, err
	}
	o.reader.addFiles(seen.Local, contents)
	seen.Now = time.Now()
	o.reader.confirmAbsence(ctx, o.token, seen, nil)
	return seen, nil
}

// agentOf asks for a few services by ID, which is much cheaper on a large node. A
// consistent reading takes the agent's lists, since it may be written to the catalog.
func (o *Observer) agentOf(ctx context.Context, cache *node.Cache, units []registry.Key, catalog *registry.Catalog, consistent bool) (*registry.View, error) {
	contents, err := o.Mirror.ReadSome(datadir.Selection{Units: units})
	if err != nil {
		return nil, err
	}
	ids := map[string]bool{}
	for _, e := range contents.Entries {
		ids[e.Owner()] = true
	}
	for _, row := range catalog.Services {
		ids[row.ID] = true
	}
	for _, unit := range units {
		for _, service := range cache.Unit(unit).Services {
			ids[service.ID] = true
		}
	}
	some, sorted := Select(units), slices.Sorted(maps.Keys(ids))
	if consistent || len(some.Checks) > 0 || len(ids) > mostByID || slices.ContainsFunc(sorted, func(id string) bool { return !registry.Addressable(id) }) {
		return o.Consul.AgentViewOf(ctx, o.token, some)
	}
	return o.Consul.AgentViewByID(ctx, o.token, sorted)
}

// catalogOf asks the servers only if the watch's copy will not do.
func (o *Observer) catalogOf(ctx context.Context, some consul.Selection, seen *node.Observation,
	consistent bool,
) (*registry.Catalog, error) {
	all, err := o.catalog.Latest()
	switch {
	case consistent:
		return o.Consul.CatalogOf(ctx, o.token, seen.Node, consul.Consistent, some)
	case err != nil:
		return nil, err
	case all == nil || o.catalog.Behind():
		return o.Consul.CatalogOf(ctx, o.token, seen.Node, consul.Stale, some)
	}
	var services []*registry.Service
	for _, service := range all.Services {
		if seen.Covers(node.UnitOfService(service.ID)) {
			services = append(services, service)
		}
	}
	var checks []*registry.Check
	for _, check := range all.Checks {
		if check.ID == registry.SerfCheckID || seen.Covers(node.UnitOfCheck(check)) {
			checks = append(checks, check)
		}
	}
	return &registry.Catalog{Node: all.Node, View: registry.NewView(services, checks)}, nil
}
