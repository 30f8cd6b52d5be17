package oneshot

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/reconcile/undo"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// UndoAll puts back what a cleanup deleted, with the tokens of a cleanup. Those write only to the
// catalog: what the local agent held goes to the daemon, which registers it under a token that it keeps.
// to is as for control.UndoOptions.To.
func UndoAll(
	ctx context.Context, s *config.Settings, logger hclog.Logger, deletes []intent.Deleted, to string,
) ([]undo.Outcome, error) {
	borrowed, err := Borrow(ctx, s, false, logger)
	if err != nil {
		return nil, err
	}
	defer borrowed.Release()
	u := fileUndo{daemon: control.Client{StateDir: s.StateDir}}
	u.Undo = undo.Undo{
		Consul: borrowed.Consul, Cleanup: borrowed.Cleanup, Spare: u.spare, To: to,
		RowWriter: func(context.Context, string, string) (secret.Token, error) { return borrowed.Registration, nil },
	}
	u.Self, err = u.Consul.Self(ctx, borrowed.Cleanup)
	if err != nil {
		return nil, fmt.Errorf("%w; undo has to know which node is this one, and needs agent:read", err)
	}
	undone := []undo.Outcome{}
	for _, d := range deletes {
		undone = append(undone, u.putBack(ctx, d))
	}
	return undone, nil
}

// fileUndo is one run of UndoAll.
type fileUndo struct {
	undo.Undo
	daemon control.Client
	// untold is set when no daemon could be told to leave an entry alone.
	untold bool
}

func (u *fileUndo) spare(ctx context.Context, keys []registry.Key) error {
	err := u.daemon.Spare(ctx, keys)
	u.untold = errors.Is(err, control.ErrNotRunning)
	if u.untold {
		return nil
	}
	return err
}

func (u *fileUndo) putBack(ctx context.Context, d intent.Deleted) undo.Outcome {
	var notes []string
	if atThisAgent := len(d.Files) > 0 && strings.EqualFold(d.Node, u.Self.Node); atThisAgent {
		undone, err := u.daemon.Undo(ctx, control.UndoOptions{Record: &d, To: u.To})
		if err == nil {
			return undone
		}
		notes = append(notes, "the daemon did not take over: "+err.Error())
	}
	u.untold = false
	undone := u.PutBack(ctx, d)
	if u.untold && len(notes) == 0 {
		notes = append(notes, "no daemon runs in "+u.daemon.StateDir+", so none was told to leave it alone")
	}
	undone.Detail = strings.TrimPrefix(strings.Join(append([]string{undone.Detail}, notes...), "; "), "; ")
	return undone
}
