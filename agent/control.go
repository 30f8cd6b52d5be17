package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"strconv"
	"time"

	"regkeep/agent/internal/control"
	"regkeep/registry/intent"
)

func (d *daemon) controlHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) { control.Answer(w, d.status(), nil) })
	mux.HandleFunc("GET /log", func(w http.ResponseWriter, r *http.Request) {
		n, _ := strconv.Atoi(r.FormValue("n"))
		events, err := d.log.History(max(n, 0))
		control.Answer(w, events, err)
	})
	mux.HandleFunc("POST /rotate", func(w http.ResponseWriter, r *http.Request) {
		timeout, _ := time.ParseDuration(r.FormValue("timeout"))
		ctx, cancel := context.WithTimeout(r.Context(), timeout)
		defer cancel()
		rotation, err := d.session.Load().rotate(ctx, r.FormValue("revoke-now") == "true", r.FormValue("force") == "true")
		control.Answer(w, rotation, err)
	})
	return mux
}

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

// Rotate rotates now, and returns when the entries have moved.
func (c Control) Rotate(ctx context.Context, revokeNow bool, timeout time.Duration) (*Rotation, error) {
	return control.Ask[*Rotation](ctx, c.StateDir, http.MethodPost, fmt.Sprintf("/rotate?revoke-now=%t&timeout=%dns", revokeNow, timeout), timeout)
}

// RotateAndForce is Rotate with revokeNow, and also revokes the old tokens that
// are still in use.
func (c Control) RotateAndForce(ctx context.Context, timeout time.Duration) (*Rotation, error) {
	return control.Ask[*Rotation](ctx, c.StateDir, http.MethodPost, fmt.Sprintf("/rotate?revoke-now=true&force=true&timeout=%dns", timeout), timeout)
}
