package reconcile

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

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
	// again reads the witnesses anew, just before or after a batch of deletes,
	// and returns the evidence that they still give.
	again(ctx context.Context) (*scene, []claim, error)
	// readCatalog reads the node's rows consistently.
	readCatalog(ctx context.Context) (*registry.Catalog, error)
}

// collector removes orphans.
type collector struct {
	consul                *consul.Client
	registration, cleanup secret.Token
	slots                 *semaphore.Weighted
	batchSize             int
	attempted             func() // called after each delete; may be nil
}

func newCollector(client *consul.Client, registration, cleanup secret.Token, atOnce int) *collector {
	return &collector{
		consul: client, registration: registration, cleanup: cleanup,
		slots: semaphore.NewWeighted(int64(atOnce)), batchSize: batchRounds * atOnce,
	}
}

// remove deletes one node's orphans and sets their results. Each batch is read
// again before, and read back after. What is not reached stays Planned.
func (c *collector) remove(ctx context.Context, src source, orphans []*Orphan) {
	if len(orphans) == 0 || ctx.Err() != nil {
		return
	}
	// Once a delete is sent, its answer and the read-back are owed to the caller.
	owed, cancel := wait.Outlive(ctx, finishWithin)
	defer cancel()

	s, claims, err := src.again(ctx)
	for batch := range slices.Chunk(orphans, c.batchSize) {
		if ctx.Err() != nil {
			break
		}
		if err != nil {
			fail(batch, Planned, fmt.Errorf("not tried: %w", err))
			continue
		}
		c.deleteBatch(ctx, owed, s, claims, batch)
		// A refusal is quick, and says nothing of the next entry. An outage is neither.
		if !slices.ContainsFunc(batch, func(o *Orphan) bool { return o.Result != Failed || lasting(o.err) }) {
			err = fmt.Errorf("the deletes before it all failed: %w", batch[0].err)
			continue
		}
		if s.local == nil && len(orphans) <= c.batchSize {
			break // there is no agent to read back from
		}
		local := s.local != nil
		if s, claims, err = src.again(owed); err == nil {
			c.putBack(owed, s, batch)
		} else if local {
			fail(batch, Removed, fmt.Errorf("the delete was accepted, but the agent would not say whether its owner came back meanwhile: %w", err))
		}
	}
	c.readBack(owed, src, orphans)
}

func fail(orphans []*Orphan, from Result, err error) {
	for _, o := range orphans {
		if o.Result == from {
			o.fail(err)
		}
	}
}

func (c *collector) deleteBatch(ctx, owed context.Context, s *scene, claims []claim, batch []*Orphan) {
	stands := make(map[claimID]bool, len(claims))
	for _, claim := range claims {
		stands[claim.id()] = true
	}
	var running sync.WaitGroup
	for _, o := range batch {
		// One that has turned up at the agent was planned on more evidence than is left.
		atAgent := s.local != nil && s.local.agent.Has(o.key)
		if !stands[claimID{o.Kind, o.key.Folded()}] || atAgent && !o.atAgent {
			o.Result, o.Detail = Kept, "the evidence no longer held just before the delete"
			continue
		}
		if ctx.Err() != nil || c.slots.Acquire(ctx, 1) != nil {
			break
		}
		o.atAgent = atAgent
		running.Go(func() {
			defer c.slots.Release(1)
			o.Result = Removed
			if err := c.delete(owed, s, o); err != nil {
				o.fail(err)
			}
			if c.attempted != nil {
				c.attempted()
			}
		})
	}
	running.Wait()
}

func (c *collector) delete(ctx context.Context, s *scene, o *Orphan) error {
	if o.Kind == DeadNode {
		return needs(c.consul.DeleteFailedNode(ctx, c.cleanup, s.catalog), "cleanup", rule("node", o.Node, "write"))
	}
	// The agent goes first: a row that it still holds would only come back.
	if o.atAgent {
		if err := c.consul.Deregister(ctx, c.registration, o.key); err != nil && !errors.Is(err, consul.ErrUnknownID) {
			return needs(err, "registration", writeRule(serviceName(s.local.agent, o.key), o.Node))
		}
	}
	if err := c.consul.DeleteRow(ctx, c.cleanup, o.Node, o.key); !errors.Is(err, consul.ErrUnknownID) {
		return needs(err, "cleanup", rule("node", o.Node, "write"))
	}
	return nil
}

// serviceName is the name of the service that an entry is or belongs to, or "".
func serviceName(view *registry.View, key registry.Key) string {
	if service := view.Service(key.ID); key.Kind == registry.KindService && service != nil {
		return service.Name
	}
	if check := view.Check(key.ID); key.Kind == registry.KindCheck && check != nil {
		return check.ServiceName
	}
	return ""
}

var errNotPutBack = errors.New("its owner registered it again during the delete, and it may be missing from the catalog until the agent's next full sync")

const ownerIsBack = "its owner registered it again, and it is back in the catalog"

// putBack restores the rows of entries that were registered while they were being
// deleted. The agent believes them to be in the catalog, and would not notice
// before its next full sync.
func (c *collector) putBack(ctx context.Context, s *scene, batch []*Orphan) {
	for _, o := range batch {
		if o.Result != Removed || s.local == nil || !s.local.agent.Has(o.key) {
			continue
		}
		o.Result, o.Detail = Kept, ownerIsBack
		if o.atAgent {
			o.Result, o.Detail = CameBack, "something registered it at the agent again"
		}
		keys := []registry.Key{o.key}
		if o.key.Kind == registry.KindService {
			for _, check := range s.local.agent.ChecksOf(o.key.ID) {
				keys = append(keys, registry.CheckKey(check.ID))
			}
		}
		if err := writeRows(ctx, c.consul, c.registration, s, keys); err != nil {
			o.fail(fmt.Errorf("%w: %w", errNotPutBack, err))
		}
	}
}

// writeRows writes the agent's view of one service's entries, or of one
// node-level check, to the catalog.
func writeRows(ctx context.Context, client *consul.Client, token secret.Token, s *scene, keys []registry.Key) error {
	var service json.RawMessage
	var checks []json.RawMessage
	for _, key := range keys {
		if key.Kind == registry.KindService {
			service = s.local.agent.Service(key.ID).CatalogForm(s.catalog.Service(key.ID))
		} else {
			checks = append(checks, s.local.agent.Check(key.ID).Raw)
		}
	}
	err := client.Repair(ctx, token, s.node, service, checks)
	return needs(err, "registration", writeRule(serviceName(s.local.agent, keys[0]), s.node))
}

// readBack lets only the catalog say that a delete worked.
func (c *collector) readBack(ctx context.Context, src source, orphans []*Orphan) {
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
