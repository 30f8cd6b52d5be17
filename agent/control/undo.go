package control

import (
	"context"
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile/orphan"
	"regkeep/reconcile/undo"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// The agent stores the token of a registration, and those of undo and cleanup are borrowed.
// So they have the daemon register for them.

const undoWithin = time.Minute

// DeleteSummary describes a delete of the daemon's that can be undone.
type DeleteSummary struct {
	Time      time.Time `json:"time"`
	ServiceID string    `json:"service_id"`
	CheckID   string    `json:"check_id"`
	Name      string    `json:"name"`
	Evidence  string    `json:"evidence"`
}

// UndoOptions say what to put back.
type UndoOptions struct {
	// Record is a delete of a cleanup. Without it, ID is that of a service or a check that the daemon has deleted.
	Record *intent.Deleted
	ID     string
	// To is the name of the token to register it under. If it is empty, that is the one that it was on.
	To string
}

// Deletes lists what the daemon has deleted and can put back.
func (c Client) Deletes(ctx context.Context) ([]DeleteSummary, error) {
	return ask[[]DeleteSummary](ctx, c, routeDeletes, nothing{}, 0)
}

// Undo has the daemon put back a service or a check.
func (c Client) Undo(ctx context.Context, asked UndoOptions) (undo.Outcome, error) {
	return ask[undo.Outcome](ctx, c, routeUndo, asked, undoWithin)
}

// Spare has the daemon leave entries alone that are about to be put back.
func (c Client) Spare(ctx context.Context, keys []registry.Key) error {
	_, err := ask[nothing](ctx, c, routeSpare, keys, 0)
	return err
}

// ClearTombstones has the daemon clear the tombstones of what a cleanup has removed.
func (c Client) ClearTombstones(ctx context.Context, tombstones []orphan.Tombstone) error {
	if _, err := ask[nothing](ctx, c, routeTombstones, tombstones, 0); err != nil {
		return fmt.Errorf("only the daemon can end that: %w", err)
	}
	return nil
}

// NoteNames adds to a cleanup's records the names of the tokens that the daemon holds. Without
// a daemon they keep only each token's fingerprint, which undo looks up in the intent log.
func (c Client) NoteNames(ctx context.Context, deletes []intent.Deleted) {
	if !slices.ContainsFunc(deletes, func(d intent.Deleted) bool { return len(d.Files) > 0 }) {
		return
	}
	status, err := c.Status(ctx)
	if err != nil {
		return
	}
	holders := map[secret.Fingerprint]intent.Holder{}
	for _, token := range slices.Backward(status.Tokens) { // one that two names hold counts for the first
		if token.Role != registry.CleanupRole {
			holders[token.Fingerprint] = intent.Holder{Role: token.Role}
		}
	}
	for i := range deletes {
		deletes[i].NoteNames(holders)
	}
}
