package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile/undo"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens"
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
func (s *session) undo(ctx context.Context, id string) (undo.Outcome, error) {
	return s.carryOut(ctx, undoRequest{ID: id})
}

func (s *session) putBack(ctx context.Context, deleted intent.Deleted) (undo.Outcome, error) {
	return s.carryOut(ctx, undoRequest{Record: &deleted})
}

// undoRequest has a record, or else the ID of one of the daemon's own.
type undoRequest struct {
	ID     string          `json:"id,omitempty"`
	Record *intent.Deleted `json:"record,omitempty"`
	To     string          `json:"to"`
}

func (s *session) recordFor(request undoRequest) (intent.Deleted, error) {
	if request.Record != nil {
		return *request.Record, nil
	}
	for _, key := range []registry.Key{registry.ServiceKey(request.ID), registry.CheckKey(request.ID)} {
		if deleted, recorded := s.log.Deleted.Get(key.Folded()); recorded {
			return deleted, nil
		}
	}
	return intent.Deleted{}, fmt.Errorf("the daemon has no record of deleting %q; regkeep undo lists what it has, "+
		"and -from takes the output of a cleanup", request.ID)
}

func (s *session) carryOut(ctx context.Context, request undoRequest) (undo.Outcome, error) {
	deleted, err := s.recordFor(request)
	if err != nil {
		return undo.Outcome{}, err
	}
	s.turn.Lock()
	last, cleanup, controller := s.reports.read(), s.verifiedKeepers().States().Cleanup(), s.controller.Load()
	daemon := &undo.Daemon{Mirror: s.dataDir.mirror(), Token: s.tokenOf, Turn: &s.turn}
	if controller != nil {
		daemon.Policy = controller.Scope()
	}
	s.turn.Unlock()
	switch {
	case s.settings.DryRun:
		return undo.Outcome{}, errors.New("the daemon runs with -dry-run, and writes nothing")
	case !last.Observed || cleanup == nil:
		return undo.Outcome{}, errors.New("the daemon cannot read the node; see regkeep status")
	}
	undone := undo.Undo{
		Consul: s.consul, Self: last.Self, Cleanup: *cleanup, RowWriter: s.rowWriter, Spare: s.spare,
		Daemon: daemon, To: request.To,
	}.PutBack(ctx, deleted)
	key := deleted.Key()
	s.log.Append(intent.Event{
		Action: "undo", Kind: string(key.Kind), ID: key.ID,
		Reason: fmt.Sprintf("%s: %s", undone.Result, cmp.Or(undone.Detail, "it is back")),
	})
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

// keeperOf returns nil if the settings do not have a name.
func (s *session) keeperOf(role string) *tokens.Keeper {
	if rolename.IsOfService(role) {
		return s.verifiedKeepers().Need(role)
	}
	return s.verifiedKeepers().Get(role)
}

// tokenOf returns the current token of a name, and waits for one that is being obtained.
func (s *session) tokenOf(ctx context.Context, role string) (secret.Token, error) {
	for keeper := s.keeperOf(role); keeper != nil; wait.Sleep(ctx, 20*time.Millisecond) {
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
func (s *session) rowWriter(ctx context.Context, role, service string) (secret.Token, error) {
	if s.keeperOf(role) != nil {
		return s.tokenOf(ctx, role)
	}
	right := consul.Right{Resource: "service", Segment: service, Access: "write"}
	for _, k := range s.verifiedKeepers().All() {
		if state := k.State(); state.Ready && k.Role() != registry.CleanupRole {
			if lacking, err := s.consul.Lacks(ctx, state.Current, right); err != nil || len(lacking) == 0 {
				return state.Current, err
			}
		}
	}
	return secret.Token{}, errors.New("none of the daemon's tokens has " + right.Rule())
}
