package ttl

import (
	"context"
	"errors"
	"time"

	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// round has what one look at the deadlines that are due has learned from the agent.
type round struct {
	*Watchdog
	// views has what each token can see. One is read when first needed.
	views map[secret.Token]*registry.View
	// unrecorded is set once a heartbeat has left no record.
	unrecorded bool
}

// settle handles one deadline that is due. It returns when to look again, or zero if
// the deadline has ended.
func (r *round) settle(ctx context.Context, check *registry.Entry, d intent.Deadline) time.Time {
	if due, overdue := r.due(check, d); !overdue {
		return due
	}
	token := r.policy.Load().Successor(check.Token)
	if token == nil {
		token = &check.Token // ours, since we moved it; the agent may still take it
	}
	atAgent := r.read(ctx, *token, check.ID)
	switch {
	case atAgent == nil:
		return r.retryAt()
	case atAgent.Status == registry.Critical:
		return time.Time{}
	}
	if due, overdue := r.due(check, d); !overdue { // the reading took time
		return due
	}
	recorded, err := r.heartbeatIsRecorded(ctx, *token, check, atAgent)
	switch {
	case err != nil:
		r.Logger.Debug("could not try a heartbeat for an expired TTL check", "id", check.ID, "error", err)
		return r.retryAt()
	case !recorded:
		r.Add(task.NotExpired, check.Key, "its heartbeats leave no record in the agent's data directory, "+
			"so it is left to the agent's own timer; is that disk full or read-only?")
		r.markUnrecorded(check)
	default:
		r.fail(ctx, *token, check)
	}
	r.Recorded()
	return time.Time{}
}

// due returns when a deadline is next to be looked at, or zero if it has ended.
func (w *Watchdog) due(check *registry.Entry, d intent.Deadline) (at time.Time, overdue bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := w.now()
	if current, _ := w.Log.Deadlines.Get(check.Key); current != d {
		return now, false
	}
	if d.Unrecorded || !w.stands(check, d, now) {
		return time.Time{}, false
	}
	at = w.lastSign(check, d.Since, now).Add(d.TTL + margin)
	return at, !now.Before(at)
}

func (w *Watchdog) retryAt() time.Time {
	now, _ := w.Clock()
	return now.Add(retryEvery)
}

// read returns nil if the agent does not show the check.
func (r *round) read(ctx context.Context, token secret.Token, id string) *registry.Check {
	if r.views[token] == nil {
		view, err := r.Consul.AgentView(ctx, token)
		if err != nil {
			view = registry.NewView(nil, nil)
		}
		r.views[token] = view
	}
	return r.views[token].Check(id)
}

// heartbeatIsRecorded sends a heartbeat that changes nothing, and looks for its record. The
// agent takes heartbeats that it cannot record, so only this shows that a missing record
// means a missing heartbeat.
func (r *round) heartbeatIsRecorded(
	ctx context.Context, token secret.Token, check *registry.Entry, atAgent *registry.Check,
) (bool, error) {
	if r.unrecorded {
		return false, nil
	}
	before := r.Files.Heartbeat(check).At
	err := r.Consul.UpdateTTL(ctx, token, check.ID, atAgent.Status, atAgent.Output())
	if err != nil && !errors.Is(err, consul.ErrNotStored) {
		return false, err
	}
	r.unrecorded = err != nil
	after := r.Files.Heartbeat(check).At
	return err == nil && !after.IsZero() && !after.Equal(before), nil
}

// fail is recorded first, since the agent may fail the check and answer with an error.
func (r *round) fail(ctx context.Context, token secret.Token, check *registry.Entry) {
	t := task.Task{Action: task.ExpireTTL, Key: check.Key}
	r.Add(t.Action, t.Key, "no heartbeat within its TTL, whose timer a move had restarted")
	if err := r.Consul.FailTTL(ctx, token, check.ID, ExpiredOutput); err != nil {
		r.Failed(t, "", err)
	}
}
