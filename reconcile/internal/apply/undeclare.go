package apply

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/plan"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
)

// undeclare removes what a declaration that is gone had registered.
func (a Applier) undeclare(ctx context.Context, s plan.Step) error {
	if s.Applied.MayBeRegistered() {
		if err := a.deregister(ctx, s, s.Key); err != nil {
			return needsWrite(err, s)
		}
	}
	a.Log.Declared.Delete(s.Key)
	return nil
}

// removeOldParts takes them one by one: replace-existing-checks would end maintenance mode too.
func (a Applier) removeOldParts(ctx context.Context, s plan.Step) error {
	if s.Applied == nil {
		return nil
	}
	for _, part := range s.Applied.Parts {
		if a.Cache.Knows(part) && !a.Facts.Policy.Exclude.Match(part.ID) {
			if err := a.deregister(ctx, s, part); err != nil {
				return err
			}
		}
	}
	return nil
}

// deregister leaves alone what is still declared, and what is no longer regkeep's
// registration: the file went back to Consul's configuration, or another owner took the ID.
// It sends nothing until the record that undo needs is on disk.
func (a Applier) deregister(ctx context.Context, s plan.Step, key registry.Key) error {
	file := a.Cache.File(key)
	takenOver := a.Facts.HasFiles && (file == nil || !a.Facts.Policy.Registered(file, s.Role, plan.RoleOf(*s.Applied)))
	if a.Facts.Declared.Keeps(key, s.Role) || takenOver {
		return nil
	}
	record := a.recordOf(key, s)
	// On an older token the row may stay behind. The record of its delete then takes over these files.
	record.Finished = file == nil || a.Facts.Policy.InPlace(file)
	if err := a.record(record); err != nil {
		return fmt.Errorf("%s stays until its delete can be recorded: %w", key, err)
	}
	if err := a.Consul.Deregister(ctx, s.Token, key); !errors.Is(err, consul.ErrUnknownID) {
		return err
	}
	return nil
}

// record writes a delete to disk. If that fails, the record of deletes stays as it was.
func (a Applier) record(d intent.Deleted) error {
	key := d.Key().Folded()
	takeBack := a.Log.Deleted.Keep(key)
	a.Log.Deleted.Put(key, d)
	if err := a.Log.Flush(); err != nil {
		takeBack()
		return err
	}
	a.Log.ForgetDeleted()
	return nil
}

// recordOf returns all that deregistering a declared entry removes.
func (a Applier) recordOf(key registry.Key, s plan.Step) intent.Deleted {
	unit := a.Cache.UnitWith(key)
	agent := registry.NewView(unit.Services, unit.Checks)
	d := intent.Deleted{
		Time: time.Now(), Kind: intent.Undeclared, Node: a.Facts.Self.Node, Role: s.Role,
		Evidence: "it is no longer declared in " + s.Applied.File,
		Files:    intent.FilesOf(key, unit.Stored(), a.Facts.Self.MarksSidecars()),
	}
	// An entry that the agent does not list, as during a reload, gets a row with its ID alone.
	if key.Kind == registry.KindCheck {
		d.CheckID = key.ID
		d.Row, _ = json.Marshal(struct{ CheckID string }{key.ID})
		if check := agent.Check(key.ID); check != nil {
			d.Name, d.Row = check.Name, check.Raw
		}
		return d
	}
	d.ServiceID, d.Name = key.ID, node.ServiceName(agent, key)
	d.Row, _ = json.Marshal(struct{ ID string }{key.ID})
	if service := agent.Service(key.ID); service != nil {
		d.Row = service.Raw
	}
	for _, check := range agent.ChecksOf(key.ID) {
		d.Checks = append(d.Checks, check.Raw)
	}
	d.AddSidecarChecks(agent)
	return d
}
