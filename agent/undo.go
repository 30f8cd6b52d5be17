package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/agent/control"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/undo"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// spareFor is how long the daemon leaves alone what was put back.
const spareFor = time.Hour

// Deletes lists the record of deletes, oldest first. The rows may hold check headers.
func (d *daemon) Deletes() []control.DeleteSummary {
	list := []control.DeleteSummary{}
	for _, one := range d.log.Deleted.All() {
		list = append(list, control.DeleteSummary{
			Time: one.Time, ServiceID: one.ServiceID, CheckID: one.CheckID, Name: one.Name, Evidence: one.Evidence,
		})
	}
	slices.SortFunc(list, func(a, b control.DeleteSummary) int { return a.Time.Compare(b.Time) })
	return list
}

func (d *daemon) recordFor(request control.UndoOptions) (intent.Deleted, error) {
	if request.Record != nil {
		return *request.Record, nil
	}
	for _, key := range []registry.Key{registry.ServiceKey(request.ID), registry.CheckKey(request.ID)} {
		if deleted, recorded := d.log.Deleted.Get(key.Folded()); recorded {
			return deleted, nil
		}
	}
	return intent.Deleted{}, fmt.Errorf("the daemon has no record of deleting %q; regkeep undo lists what it has, "+
		"and -from takes the output of a cleanup", request.ID)
}

// Undo implements control.Daemon.
func (d *daemon) Undo(ctx context.Context, request control.UndoOptions) (undo.Outcome, error) {
	deleted, err := d.recordFor(request)
	if err != nil {
		return undo.Outcome{}, err
	}
	d.turn.Lock()
	last, cleanup := d.reports.read(), d.keepers.Verified().Cleanup()
	daemon := &undo.Daemon{Mirror: d.dataDir.mirror(), Token: d.tokenOf, Turn: &d.turn, Policy: d.controller.Scope()}
	daemon.Withdrawn = d.log.Withdrawn.All()
	d.turn.Unlock()
	switch {
	case d.settings().DryRun:
		return undo.Outcome{}, errors.New("the daemon runs with -dry-run, and writes nothing")
	case !last.Observed || cleanup == nil:
		return undo.Outcome{}, errors.New("the daemon cannot read the node; see regkeep status")
	}
	undone := undo.Undo{
		Consul: d.consul(), Self: last.Self, Cleanup: *cleanup, RowWriter: d.rowWriter, Spare: d.Spare,
		Daemon: daemon, To: request.To,
	}.PutBack(ctx, deleted)
	key := deleted.Key()
	d.log.Append(intent.Event{
		Action: "undo", Kind: string(key.Kind), ID: key.ID,
		Reason: fmt.Sprintf("%s: %s", undone.Result, cmp.Or(undone.Detail, "it is back")),
	})
	d.requestSync()
	return undone, nil
}

// Spare returns once the entries are safe from this daemon, also if it is restarted.
func (d *daemon) Spare(_ context.Context, keys []registry.Key) error {
	for _, key := range keys {
		d.log.Spared.Put(key.Folded(), time.Now().Add(spareFor))
	}
	return d.log.Flush()
}

// tokenOf returns the current token of a name, and waits for one that is being obtained.
func (d *daemon) tokenOf(ctx context.Context, role string) (secret.Token, error) {
	for ; ; wait.Sleep(ctx, 20*time.Millisecond) {
		keeper := d.keepers.Verified().Need(role)
		if keeper == nil {
			break
		}
		if state := keeper.State(); state.Ready {
			return state.Current, nil
		} else if len(state.Problems) > 0 || ctx.Err() != nil {
			break
		}
	}
	return secret.Token{}, fmt.Errorf("there is no valid %s token; see regkeep status", role)
}

// rowWriter returns the token of a role. If the settings lack that, it returns the first named
// token that may write the service. It is only for the catalog, which stores no token.
func (d *daemon) rowWriter(ctx context.Context, role, service string) (secret.Token, error) {
	if d.keepers.Verified().Need(role) != nil {
		return d.tokenOf(ctx, role)
	}
	right := consul.Right{Resource: "service", Segment: service, Access: "write"}
	for _, k := range d.keepers.Verified().All() {
		if state := k.State(); state.Ready && k.Role() != registry.CleanupRole {
			if lacking, err := d.consul().Lacks(ctx, state.Current, right); err != nil || len(lacking) == 0 {
				return state.Current, err
			}
		}
	}
	return secret.Token{}, errors.New("none of the daemon's tokens has " + right.Rule())
}

// TakeTombstones implements control.Daemon.
func (d *daemon) TakeTombstones(_ context.Context, tombstones []orphan.Tombstone) error {
	if d.settings().DryRun || d.dataDir.mirror() == nil || d.keepers.Verified().Get(registry.RegistrationRole) == nil {
		return errors.New("it needs a registration token and the agent's data directory, and no -dry-run")
	}
	for _, t := range tombstones {
		d.log.Tombstones.Put(t.Key, intent.Tombstone{Checks: t.Checks, Since: time.Now()})
	}
	d.requestSync()
	return d.log.Flush()
}
