// Package observe reads and watches the local node. It writes nothing.
//
// A reading takes the catalog, then the agent's lists, then the agent's files, so
// that whatever lives and is in the first is also in the others. The first two are
// read under one token, so that both are filtered alike.
package observe

import (
	"context"
	"maps"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

// askNomadFor bounds the time for which Nomad may hold up the controller.
const askNomadFor = 2 * time.Second

// Options are what an Observer reads from.
type Options struct {
	Consul  *consul.Client
	Nomad   *nomad.Client // nil if Nomad is not consulted
	DataDir datadir.Dir   // with an empty Path if there is none
	Mirror  *datadir.Mirror
	// Listed is as for Reader.
	Listed func(registry.Key) bool
	// Wake is called when a watch has news. It must not block.
	Wake func()
}

// Observer is not safe for concurrent use.
type Observer struct {
	Options
	reader Reader
	token  secret.Token // of the last whole reading
	// preferred is a registration token that reads more than the cleanup token does.
	preferred secret.Token

	self      consul.Self
	selfRead  time.Time
	selfToken secret.Token

	catalog     *consul.Watch
	serverErr   error
	serverRetry time.Time
	pauses      backoff.BackOff

	allocations *nomad.Watch
	nomadNews   atomic.Bool
}

// New returns an Observer. Its watches start with the first reading.
func New(options Options) *Observer {
	o := &Observer{
		Options: options, reader: Reader{Consul: options.Consul, Listed: options.Listed},
		pauses: task.NewBackoff(350*time.Millisecond, 20*time.Second),
	}
	switch {
	case options.Mirror != nil:
		o.reader.Files = options.Mirror
	case options.DataDir.Path != "":
		o.reader.Files = options.DataDir
	}
	return o
}

// Close stops the watches.
func (o *Observer) Close() {
	if o.catalog != nil {
		o.catalog.Stop()
	}
	if o.allocations != nil {
		o.allocations.Stop()
	}
	o.catalog, o.allocations = nil, nil
}

// Self is what the agent last said of itself.
func (o *Observer) Self() consul.Self { return o.self }

// Token is the token that the agent was last read with.
func (o *Observer) Token() secret.Token { return o.token }

// Files returns nil without a data directory.
func (o *Observer) Files() Files { return o.reader.Files }

// CatalogNews returns the kinds of row that the watch has news of, and its copy. The
// copy is nil if the watch is failing.
func (o *Observer) CatalogNews() ([]registry.Kind, *registry.Catalog) {
	if o.catalog == nil {
		return nil, nil
	}
	kinds := o.catalog.TakeNews()
	catalog, err := o.catalog.Latest()
	if err != nil {
		return kinds, nil
	}
	return kinds, catalog
}

// TakeNomadNews reports whether Nomad has answered or failed since the last call.
func (o *Observer) TakeNomadNews() bool { return o.nomadNews.Swap(false) }

// Allocations returns what Nomad last said, or nil if it is not consulted.
func (o *Observer) Allocations(ids []string) *nomad.NodeReport {
	if o.allocations == nil {
		return nil
	}
	return o.allocations.Latest(ids)
}

// KnownAllocations is Allocations for all that Nomad has spoken of.
func (o *Observer) KnownAllocations() *nomad.NodeReport {
	if o.allocations == nil {
		return nil
	}
	return o.allocations.Known()
}

// AskNomad replaces what an observation has of some allocations with fresh answers.
func (o *Observer) AskNomad(ctx context.Context, seen *node.Observation, ids []string) {
	ctx, cancel := context.WithTimeout(ctx, askNomadFor)
	defer cancel()
	asked := o.Nomad.Ask(ctx, seen.Node, o.self.Datacenter, ids)
	maps.Copy(seen.Nomad.Allocations, asked.Allocations)
	seen.Nomad.Nodes, seen.Nomad.NodeErr = asked.Nodes, asked.NodeErr
}

// AgentAgain returns a copy of a whole observation with the agent read anew.
func (o *Observer) AgentAgain(ctx context.Context, seen *node.Observation) (*node.Observation, error) {
	again := *seen
	err := o.reader.Read(ctx, o.token, o.self, &again)
	return &again, err
}

// ConsistentCatalog reads at least the selected rows from the leader. It reads all
// while the watch's copy is in use, which that brings up to date.
func (o *Observer) ConsistentCatalog(ctx context.Context, some consul.Selection) (*registry.Catalog, error) {
	if o.catalog.Behind() && some.Fits() {
		return o.Consul.CatalogOf(ctx, o.token, o.self.Node, consul.Consistent, some)
	}
	return o.catalog.Refresh(ctx)
}
