package orphan

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"regkeep/reconcile/guard"
	"regkeep/reconcile/internal/apply"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

// inUse reports whether the catalog has any of a tombstone's IDs. Clearing it
// would delete those rows, with no evidence and past every limit on deletes.
func inUse(catalog *registry.Catalog, key registry.Key, checkIDs []string) bool {
	return catalog.Has(key) || slices.ContainsFunc(checkIDs, func(id string) bool { return catalog.Check(id) != nil })
}

// clearTombstone makes an agent before Consul 1.15 stop retrying a deregistration
// under a dead token, by registering and deregistering the same IDs under a live
// one. An ID that is in use again has no tombstone, and is left alone.
func clearTombstone(ctx context.Context, client *consul.Client, g *guard.Guard, local *node.Local, key registry.Key, checkIDs []string) error {
	// While a check has the ID of a maintenance mode, the agent ignores a request for that mode
	// and leaves no trace of it. So the tombstones of such IDs are not cleared.
	checkIDs = slices.DeleteFunc(slices.Clone(checkIDs), func(id string) bool { return local.Knows(registry.CheckKey(id)) || isMaintenance(id) })
	serviceID := key.ID
	if key.Kind == registry.KindCheck {
		// At node level a critical check would fail every service on the node.
		serviceID = registry.TombstoneName
		if len(checkIDs) == 0 {
			return nil
		}
	}
	// Deregistering the ID would take a sidecar along.
	if !registry.Addressable(serviceID) || local.Knows(registry.ServiceKey(serviceID)) ||
		local.Knows(registry.ServiceKey(registry.SidecarID(serviceID))) {
		return nil
	}
	held, err := client.Holds(ctx, g.Token, serviceID)
	if err == nil && !held {
		_, err = g.Flash(ctx, registry.Tombstone(serviceID, checkIDs))
	}
	if errors.Is(err, guard.ErrChanged) {
		return nil
	}
	return report.Needs(err, registry.RegistrationRole, report.Rule("service", registry.TombstoneName, "write"))
}

func isMaintenance(checkID string) bool {
	return checkID == "_node_maintenance" || strings.HasPrefix(checkID, "_service_maintenance:")
}

const (
	// clearsAtOnce bounds the time for which clearing holds up other work.
	clearsAtOnce = 64
	// clearLater is how long a clearing that is due waits to share a consistent reading
	// with a delete, before it has one taken for itself.
	clearLater = 2 * time.Second
)

// tombstoneClear is the clearing of one tombstone, or the removal of what an interrupted one left.
type tombstoneClear struct {
	task.Task
	reason string
	token  secret.Token
	checks []string
}

func (p *cleanupPlanner) planTombstones() {
	seen, token := p.plan.seen, p.facts.Policy.Token(registry.RegistrationRole)
	if token == nil || p.facts.Unguarded || !p.facts.HasFiles || seen.Local.Reloading {
		return
	}
	add := func(one tombstoneClear, due time.Time) {
		ready := seen.FromLeader() && !p.Now.Before(due) || p.Reached(due.Add(clearLater))
		if ready && p.attempt(one.Task) && len(p.plan.tombstones) < clearsAtOnce {
			one.token = *token
			p.plan.tombstones = append(p.plan.tombstones, one)
		}
	}
	tombstones := p.log.Tombstones.All()
	for _, key := range slices.SortedFunc(maps.Keys(tombstones), registry.Key.Compare) {
		if t := tombstones[key]; !inUse(seen.Catalog, key, t.Checks) && p.Now.After(p.sparedUntil(key)) {
			add(tombstoneClear{Task: task.Task{Action: task.Tombstone, Key: key}, checks: t.Checks, reason: "this Consul version retries a blocked deregistration for ever"},
				t.Since.Add(scope.ShortGrace(p.facts.Policy.Rules)))
		}
	}
	// A crash between the two halves of a clearing leaves the placeholder service registered.
	for key, e := range seen.Local.Files {
		if isTombstone(e) {
			add(tombstoneClear{Task: task.Task{Action: task.Deregister, Key: key}, reason: "left by an interrupted tombstone clearing"}, e.Written.Add(time.Second))
		}
	}
}

func isTombstone(e *registry.Entry) bool {
	return e != nil && e.Kind == registry.KindService && e.Name == registry.TombstoneName
}

// clearTombstones returns its token if that turns out to be dead.
func (c *Cleaner) clearTombstones(ctx context.Context, a apply.Applier, p Plan) (dead []secret.Token) {
	for _, one := range p.tombstones {
		err := c.clearOne(ctx, a, p.seen.Local, one)
		switch {
		case err == nil:
			c.retries.Forget(one.Task)
		case c.retries.Note(one.Task, one.token, err):
			a.Failed(one.Task, registry.RegistrationRole, err)
		}
		if errors.Is(err, secret.ErrDead) {
			return []secret.Token{one.token}
		}
		if ctx.Err() != nil {
			break
		}
	}
	return nil
}

func (c *Cleaner) clearOne(ctx context.Context, a apply.Applier, local *node.Local, one tombstoneClear) error {
	if one.Action == task.Deregister {
		files, err := a.Mirror.ReadSome(datadir.Selection{Entries: []registry.Key{one.Key}})
		if err != nil || !isTombstone(files.Entries[one.Key]) {
			return err
		}
		return a.Consul.Deregister(ctx, one.token, one.Key)
	}
	err := clearTombstone(ctx, a.Consul, a.Guard(one.token), local, one.Key, one.checks)
	a.NoteRace(one.Key, err)
	// A tombstone only adds lines to the agent's log, so a clearing that keeps failing is given up.
	if err == nil || task.Lasting(err) || c.retries.Of(one.Task).Stuck() {
		c.log.Tombstones.Delete(one.Key)
	}
	return err
}
