package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// spareFor is how long the daemon leaves alone what was put back.
const spareFor = time.Hour

// DeleteSummary describes a delete of the daemon's that can be undone.
type DeleteSummary struct {
	Time      time.Time `json:"time"`
	ServiceID string    `json:"service_id"`
	CheckID   string    `json:"check_id"`
	Name      string    `json:"name"`
	Evidence  string    `json:"evidence"`
}

// deletes lists the record of deletes, oldest first. The rows may hold check headers.
func (d *daemon) deletes() []DeleteSummary {
	list := []DeleteSummary{}
	for _, one := range d.log.Deleted.All() {
		list = append(list, DeleteSummary{one.Time, one.ServiceID, one.CheckID, one.Name, one.Evidence})
	}
	slices.SortFunc(list, func(a, b DeleteSummary) int { return a.Time.Compare(b.Time) })
	return list
}

// undo puts back the service with an ID, or else the check.
func (s *session) undo(ctx context.Context, id string) (reconcile.Undone, error) {
	deleted, recorded := s.log.Deleted.Get(registry.ServiceKey(id).Folded())
	if !recorded {
		deleted, recorded = s.log.Deleted.Get(registry.CheckKey(id).Folded())
	}
	if !recorded {
		return reconcile.Undone{}, fmt.Errorf("the daemon has no record of deleting %q; regkeep undo lists what it has, and -from takes the output of a cleanup", id)
	}
	return s.putBack(ctx, deleted)
}

func (s *session) putBack(ctx context.Context, deleted intent.Deleted) (reconcile.Undone, error) {
	last, cleanup := s.reports.read(), s.verifiedKeepers().States().Cleanup()
	switch {
	case s.settings.DryRun:
		return reconcile.Undone{}, errors.New("the daemon runs with -dry-run, and writes nothing")
	case !last.Observed || cleanup == nil:
		return reconcile.Undone{}, errors.New("the daemon cannot read the node; see regkeep status")
	}
	undone := reconcile.Undo{Consul: s.consul, Self: last.Self, Mirror: s.dataDir.mirror(), Cleanup: *cleanup, Writer: s.writerOf, Spare: s.spare}.PutBack(ctx, deleted)
	key := deleted.Key()
	s.log.Append(intent.Event{Action: "undo", Kind: string(key.Kind), ID: key.ID, Reason: fmt.Sprintf("%s: %s", undone.Result, cmp.Or(undone.Detail, "it is back"))})
	s.requestSync()
	return undone, nil
}

// spare returns once the entries are safe from this daemon, also if it is restarted.
func (d *daemon) spare(_ context.Context, keys []registry.Key) error {
	for _, key := range keys {
		d.log.Spared.Put(key.Folded(), time.Now().Add(spareFor))
	}
	return d.log.Flush()
}

// writerOf returns the token of a role. If the settings lack that, it returns the first named
// token that may write the service.
func (s *session) writerOf(ctx context.Context, role, service string) (secret.Token, error) {
	keepers := s.verifiedKeepers()
	keeper := keepers.Get(role)
	if rolename.IsOfService(role) {
		keeper = keepers.Need(role)
	}
	for ; keeper != nil; wait.Sleep(ctx, 20*time.Millisecond) {
		if state := keeper.State(); state.Ready {
			return state.Current, nil
		} else if len(state.Problems) > 0 || ctx.Err() != nil {
			return secret.Token{}, fmt.Errorf("there is no valid %s token; see regkeep status", role)
		}
	}
	right := consul.Right{Resource: "service", Segment: service, Access: "write"}
	for _, k := range keepers.All() {
		if state := k.State(); state.Ready && k.Role() != registry.CleanupRole {
			if lacking, err := s.consul.Lacks(ctx, state.Current, right); err != nil || len(lacking) == 0 {
				return state.Current, err
			}
		}
	}
	return secret.Token{}, errors.New("none of the daemon's tokens has " + right.Rule())
}
