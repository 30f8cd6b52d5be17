package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"regkeep/agent/internal/control"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/undo"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// This file has both ends of the requests by which undo and cleanup have the daemon register
// at the agent for them. The agent stores the token of a registration, and theirs are borrowed.

const undoWithin = time.Minute

// withRegistrations adds those routes to the others of the control socket.
func (d *daemon) withRegistrations(others http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", others)
	// A route of its own, since a daemon that knows no -to would choose a name by itself.
	mux.HandleFunc("POST /undo-to", func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), undoWithin)
		defer cancel()
		var request undoRequest
		var undone undo.Outcome
		err := json.NewDecoder(r.Body).Decode(&request)
		if err == nil {
			undone, err = d.session.Load().carryOut(ctx, request)
		}
		control.Answer(w, undone, err)
	})
	mux.HandleFunc("POST /tombstones", func(w http.ResponseWriter, r *http.Request) {
		var tombstones []orphan.Tombstone
		err := json.NewDecoder(r.Body).Decode(&tombstones)
		if err == nil {
			err = d.session.Load().takeTombstones(tombstones)
		}
		control.Answer(w, true, err)
	})
	return mux
}

// UndoTo is Undo onto the token with a name, whichever the entry was on.
func (c Control) UndoTo(ctx context.Context, id, to string) (undo.Outcome, error) {
	return c.undoTo(ctx, undoRequest{ID: id, To: to})
}

func (c Control) undoTo(ctx context.Context, request undoRequest) (undo.Outcome, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return undo.Outcome{}, err
	}
	return control.Send[undo.Outcome](ctx, c.StateDir, http.MethodPost, "/undo-to", body, undoWithin)
}

// NoteNames adds to a cleanup's records the names of the tokens that the daemon holds. Without
// a daemon they keep only each token's fingerprint, which undo looks up in the intent log.
func (c Control) NoteNames(ctx context.Context, deletes []intent.Deleted) {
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

// ClearTombstones has the daemon clear the tombstones of what a cleanup has removed.
func (c Control) ClearTombstones(ctx context.Context, tombstones []orphan.Tombstone) error {
	body, err := json.Marshal(tombstones)
	if err == nil {
		_, err = control.Send[bool](ctx, c.StateDir, http.MethodPost, "/tombstones", body, 0)
	}
	if err != nil {
		return fmt.Errorf("only the daemon can end that: %w", err)
	}
	return nil
}

func (s *session) takeTombstones(tombstones []orphan.Tombstone) error {
	if s.settings.DryRun || s.dataDir.mirror() == nil || s.verifiedKeepers().Get(registry.RegistrationRole) == nil {
		return errors.New("it needs a registration token and the agent's data directory, and no -dry-run")
	}
	for _, t := range tombstones {
		s.log.Tombstones.Put(t.Key, intent.Tombstone{Checks: t.Checks, Since: time.Now()})
	}
	s.requestSync()
	return s.log.Flush()
}
