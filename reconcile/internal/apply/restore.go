package apply

import (
	"context"

	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/report"
	"regkeep/tokens/problem"
)

// restore registers a unit that was lost with the data directory.
func (a Applier) restore(ctx context.Context, s plan.Step) error {
	if !s.Put.Head.Maintenance {
		_, err := a.Guard(s.Token).Create(ctx, s.Put)
		a.NoteRace(s.Put.Head.Key, err)
		if err != nil {
			return report.Needs(err, s.Role, a.rulesFor(s.Put))
		}
	}
	for _, e := range s.Put.Entries() {
		if !e.Maintenance {
			continue
		}
		if err := a.Consul.Maintain(ctx, s.Token, e); err != nil {
			a.Notices.Add(problem.New(problem.Restore, "maintenance mode was lost with the agent's data directory and could not be restored (%s): %v", e.ID, err))
			return err
		}
	}
	return nil
}

// GiveUp forgets a lost unit that is not restored, and reports it if it should have been.
func (a Applier) GiveUp(lost plan.GivenUp) {
	for _, e := range lost.Unit.Entries() {
		a.Log.Entries.Delete(e.Key)
	}
	if head := lost.Unit.Head.Key; lost.Reason != "" {
		a.Add(task.NotRestored, head, lost.Reason)
		a.Notices.Add(problem.New(problem.Restore,
			"%s was lost with the agent's data directory and is not restored, since %s; have its owner register it again", head, lost.Reason))
	}
}
