package orphan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"regkeep/reconcile/internal/apply"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// batchRounds is how many deletes follow one another on one reading.
	batchRounds = 8
	// finishWithin is how long requests that must not be left half done may take
	// after an interruption.
	finishWithin = 5 * time.Second
)

// source takes further readings of one node.
type source interface {
	// again takes a new reading, just before or after a batch of deletes, and
	// returns it with the evidence that it gives.
	again(ctx context.Context) (*node.Observation, []Evidence, error)
	// readCatalog reads the node's rows consistently.
	readCatalog(ctx context.Context) (*registry.Catalog, error)
}

// writers chooses the token for an entry that the local agent holds.
type writers func(*node.Observation, registry.Key) plan.Writer

// deleter removes orphans.
type deleter struct {
	consul    *consul.Client
	writerFor writers
	cleanup   secret.Token
	slots     *semaphore.Weighted
	batchSize int
	attempted func() // called after each delete
}

func newDeleter(client *consul.Client, writerFor writers, cleanup secret.Token, atOnce int) *deleter {
	return &deleter{
		consul: client, writerFor: writerFor, cleanup: cleanup, attempted: func() {},
		slots: semaphore.NewWeighted(int64(atOnce)), batchSize: batchRounds * atOnce,
	}
}

// remove deletes one node's orphans and sets their results. Each batch is read
// again before, and read back after. What is not reached stays Planned.
func (d *deleter) remove(ctx context.Context, src source, orphans []*Orphan) {
	if len(orphans) == 0 || ctx.Err() != nil {
		return
	}
	// A delete that was sent is finished and read back even if ctx ends.
	finishing, cancel := wait.Outlive(ctx, finishWithin)
	defer cancel()

	seen, evidence, err := src.again(ctx)
	for batch := range slices.Chunk(orphans, d.batchSize) {
		if ctx.Err() != nil {
			break
		}
		if err == nil && !seen.FromLeader() {
			err = node.ErrStale
		}
		if err != nil {
			fail(batch, Planned, fmt.Errorf("not tried: %w", err))
			continue
		}
		d.deleteBatch(ctx, finishing, seen, evidence, batch)
		// If every delete failed and none was a refusal, Consul is taken to be down, and the
		// later batches are not tried.
		if !slices.ContainsFunc(batch, func(o *Orphan) bool { return o.Result != Failed || task.Lasting(o.err) }) {
			err = fmt.Errorf("the deletes before it all failed: %w", batch[0].err)
			continue
		}
		if seen.Local == nil && len(orphans) <= d.batchSize {
			break // there is no agent to read back from
		}
		local := seen.Local != nil
		seen, evidence, err = src.again(finishing)
		if err == nil {
			d.putBack(finishing, seen, batch)
		} else if local {
			fail(batch, Removed, fmt.Errorf("the delete was accepted, but the agent would not say whether its owner came back meanwhile: %w", err))
		}
	}
	d.readBack(finishing, src, orphans)
}

func fail(orphans []*Orphan, from Result, err error) {
	for _, o := range orphans {
		if o.Result == from {
			o.fail(err)
		}
	}
}

func (d *deleter) deleteBatch(ctx, finishing context.Context, seen *node.Observation, evidence []Evidence, batch []*Orphan) {
	stands := make(map[evidenceID]bool, len(evidence))
	for _, e := range evidence {
		stands[e.id()] = true
	}
	var running sync.WaitGroup
	for _, o := range batch {
		// One that has turned up at the agent was planned on more evidence than is left.
		atAgent := seen.Local != nil && seen.Local.Agent.Has(o.key)
		if !stands[o.evidenceID()] || atAgent && !o.atAgent {
			o.Result, o.Detail = Kept, "the evidence no longer held just before the delete"
			continue
		}
		if ctx.Err() != nil || d.slots.Acquire(ctx, 1) != nil {
			break
		}
		o.atAgent = atAgent
		running.Go(func() {
			defer d.slots.Release(1)
			o.Result = Removed
			if err := d.delete(finishing, seen, o); err != nil {
				o.fail(err)
			}
			d.attempted()
		})
	}
	running.Wait()
}

func (d *deleter) delete(ctx context.Context, seen *node.Observation, o *Orphan) error {
	if o.Kind == DeadNode {
		return report.Needs(d.consul.DeleteFailedNode(ctx, d.cleanup, seen.Catalog), registry.CleanupRole, report.Rule("node", o.Node, "write"))
	}
	// The agent goes first: a row that it still holds would only come back.
	if o.atAgent {
		w := d.writerFor(seen, o.key)
		if err := d.consul.Deregister(ctx, w.Token, o.key); err != nil && !errors.Is(err, consul.ErrUnknownID) {
			return report.Needs(err, w.Role, report.WriteRule(node.ServiceName(seen.Local.Agent, o.key), o.Node))
		}
	}
	if err := d.consul.DeleteRow(ctx, d.cleanup, o.Node, o.key); !errors.Is(err, consul.ErrUnknownID) {
		return report.Needs(err, registry.CleanupRole, report.Rule("node", o.Node, "write"))
	}
	return nil
}

var errNotPutBack = errors.New("its owner registered it again during the delete, and it may be missing from the catalog until the agent's next full sync")

const ownerIsBack = "its owner registered it again, and it is back in the catalog"

// putBack restores the rows of entries that were registered while they were being
// deleted. The agent believes them to be in the catalog, and would not notice
// before its next full sync.
func (d *deleter) putBack(ctx context.Context, seen *node.Observation, batch []*Orphan) {
	for _, o := range batch {
		if o.Result != Removed || seen.Local == nil || !seen.Local.Agent.Has(o.key) {
			continue
		}
		o.Result, o.Detail = Kept, ownerIsBack
		if o.atAgent {
			o.Result, o.Detail = CameBack, "something registered it at the agent again"
		}
		keys := []registry.Key{o.key}
		if o.key.Kind == registry.KindService {
			for _, check := range seen.Local.Agent.ChecksOf(o.key.ID) {
				keys = append(keys, registry.CheckKey(check.ID))
			}
		}
		w := d.writerFor(seen, o.key)
		if err := apply.WriteRows(ctx, d.consul, w.Role, w.Token, seen, keys); err != nil {
			o.fail(fmt.Errorf("%w: %w", errNotPutBack, err))
		}
	}
}

// readBack corrects the results from a consistent reading of the catalog. An orphan
// stays Removed only if its row is gone.
func (d *deleter) readBack(ctx context.Context, src source, orphans []*Orphan) {
	if !slices.ContainsFunc(orphans, func(o *Orphan) bool { return o.Result == Removed || errors.Is(o.err, errNotPutBack) }) {
		return
	}
	catalog, err := src.readCatalog(ctx)
	if err != nil {
		fail(orphans, Removed, fmt.Errorf("the delete was accepted, but could not be read back: %w", err))
		return
	}
	for _, o := range orphans {
		switch {
		case o.Kind == DeadNode && catalog.Node == nil, o.Kind != DeadNode && !catalog.Has(o.key):
		case o.Result == Removed:
			o.Result, o.Detail = CameBack, "it was deleted and is in the catalog again; find what registers it"
		case errors.Is(o.err, errNotPutBack) && !o.atAgent: // the agent's own write came after the delete
			o.Result, o.Detail, o.err = Kept, ownerIsBack, nil
		}
	}
}
