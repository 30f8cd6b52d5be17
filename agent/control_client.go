package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"regkeep/agent/internal/control"
	"regkeep/reconcile/undo"
	"regkeep/registry"
	"regkeep/registry/intent"
)

// ErrNotRunning is returned by a Control whose daemon is not running.
var ErrNotRunning = control.ErrNotRunning

// Control talks to the daemon that owns a state directory.
type Control struct{ StateDir string }

// Status returns the daemon's status.
func (c Control) Status(ctx context.Context) (*Status, error) {
	return control.Ask[*Status](ctx, c.StateDir, http.MethodGet, "/status", 0)
}

// History returns the latest n events, from the file if no daemon is running.
func (c Control) History(ctx context.Context, n int) ([]intent.Event, error) {
	events, err := control.Ask[[]intent.Event](ctx, c.StateDir, http.MethodGet, "/log?n="+strconv.Itoa(n), 0)
	if !errors.Is(err, ErrNotRunning) {
		return events, err
	}
	events, err = intent.ReadHistory(c.StateDir, n)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("there is no intent log in %s; give the -state-dir or -config of the regkeep agent", c.StateDir)
	}
	return events, err
}

// RotateOptions say what to rotate, and how.
type RotateOptions struct {
	Name string // all if empty
	// RevokeNow skips the overlap. Force then also revokes the old tokens that are still in use.
	RevokeNow, Force bool
}

// Rotate is RotateWith for every token.
func (c Control) Rotate(ctx context.Context, revokeNow bool, timeout time.Duration) (*Rotation, error) {
	return c.RotateWith(ctx, RotateOptions{RevokeNow: revokeNow}, timeout)
}

// RotateWith rotates now, and returns when the entries have moved.
func (c Control) RotateWith(ctx context.Context, o RotateOptions, timeout time.Duration) (*Rotation, error) {
	route := "/rotate"
	if o.Name != "" {
		route = "/rotate-one"
	}
	path := fmt.Sprintf("%s?name=%s&revoke-now=%t&force=%t&timeout=%dns", route, url.QueryEscape(o.Name), o.RevokeNow, o.Force, timeout)
	return control.Ask[*Rotation](ctx, c.StateDir, http.MethodPost, path, timeout)
}

// EvictOptions say which token to leave, and how.
type EvictOptions struct {
	Accessor string
	To       string // a name; if empty, the adoption rules choose
	// Vouch has the topics for which the operator has checked what regkeep cannot see.
	Vouch []Topic
}

// Evict moves the entries off a token, and says what else may depend on it.
func (c Control) Evict(ctx context.Context, o EvictOptions, timeout time.Duration) (*Eviction, error) {
	query := url.Values{"accessor": {o.Accessor}, "to": {o.To}, "timeout": {timeout.String()}}
	for _, topic := range o.Vouch {
		query.Add("vouch", string(topic))
	}
	return control.Ask[*Eviction](ctx, c.StateDir, http.MethodPost, "/evict?"+query.Encode(), timeout)
}

// Deletes lists what the daemon has deleted and can put back.
func (c Control) Deletes(ctx context.Context) ([]DeleteSummary, error) {
	return control.Ask[[]DeleteSummary](ctx, c.StateDir, http.MethodGet, "/deletes", 0)
}

// Undo has the daemon put back the service or check with an ID.
func (c Control) Undo(ctx context.Context, id string) (undo.Outcome, error) {
	query := url.Values{"id": {id}, "timeout": {time.Minute.String()}}
	return control.Ask[undo.Outcome](ctx, c.StateDir, http.MethodPost, "/undo?"+query.Encode(), time.Minute)
}

func (c Control) undoRecord(ctx context.Context, deleted intent.Deleted) (undo.Outcome, error) {
	body, err := json.Marshal(deleted)
	if err != nil {
		return undo.Outcome{}, err
	}
	return control.Send[undo.Outcome](ctx, c.StateDir, http.MethodPost, "/undo-record?timeout=1m", body, time.Minute)
}

func (c Control) spare(ctx context.Context, keys []registry.Key) error {
	query := url.Values{}
	for _, key := range keys {
		query.Add(string(key.Kind), key.ID)
	}
	_, err := control.Ask[bool](ctx, c.StateDir, http.MethodPost, "/spare?"+query.Encode(), 0)
	return err
}
