package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"regkeep/registry/intent"
)

const socketName = "control.sock"

// atSocket calls f with an address of the control socket. A path too long for a
// socket address is reached through the open directory.
func atSocket(stateDir string, f func(address string) error) error {
	const maxSocketPath = 100
	if path := filepath.Join(stateDir, socketName); len(path) <= maxSocketPath {
		return f(path)
	}
	dir, err := os.Open(stateDir)
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	return f(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), socketName))
}

// listenControl replaces any old socket: the caller holds the directory's lock.
func listenControl(stateDir string) (listener net.Listener, err error) {
	err = atSocket(stateDir, func(address string) error {
		_ = os.Remove(address)
		unix, err := net.ListenUnix("unix", &net.UnixAddr{Name: address, Net: "unix"})
		if err != nil {
			return err
		}
		unix.SetUnlinkOnClose(false)
		listener = unix
		return os.Chmod(address, 0o600)
	})
	return listener, err
}

func (d *daemon) controlHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) { answer(w, d.status(), nil) })
	mux.HandleFunc("GET /log", func(w http.ResponseWriter, r *http.Request) {
		n, _ := strconv.Atoi(r.FormValue("n"))
		events, err := d.log.History(max(n, 0))
		answer(w, events, err)
	})
	mux.HandleFunc("POST /rotate", func(w http.ResponseWriter, r *http.Request) {
		timeout, _ := time.ParseDuration(r.FormValue("timeout"))
		ctx, cancel := context.WithTimeout(r.Context(), timeout)
		defer cancel()
		rotation, err := d.session.Load().rotate(ctx, r.FormValue("revoke-now") == "true", r.FormValue("force") == "true")
		answer(w, rotation, err)
	})
	return mux
}

func answer[T any](w http.ResponseWriter, value T, err error) {
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	_ = json.NewEncoder(w).Encode(value) // the caller has gone
}

// ErrNotRunning is returned by a Control whose daemon is not running.
var ErrNotRunning = errors.New("no regkeep agent is running")

// Control talks to the daemon that owns a state directory.
type Control struct{ StateDir string }

// answerWithin is how long the daemon may take beyond the work itself.
const answerWithin = 10 * time.Second

// Status returns the daemon's status.
func (c Control) Status(ctx context.Context) (*Status, error) {
	return ask[*Status](ctx, c, http.MethodGet, "/status", 0)
}

// History returns the latest n events, from the file if no daemon is running.
func (c Control) History(ctx context.Context, n int) ([]intent.Event, error) {
	events, err := ask[[]intent.Event](ctx, c, http.MethodGet, "/log?n="+strconv.Itoa(n), 0)
	if !errors.Is(err, ErrNotRunning) {
		return events, err
	}
	if events, err = intent.ReadHistory(c.StateDir, n); errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("there is no intent log in %s; give the -state-dir or -config of the regkeep agent", c.StateDir)
	}
	return events, err
}

// Rotate rotates now, and returns when the entries have moved.
func (c Control) Rotate(ctx context.Context, revokeNow bool, timeout time.Duration) (*Rotation, error) {
	return ask[*Rotation](ctx, c, http.MethodPost, fmt.Sprintf("/rotate?revoke-now=%t&timeout=%dns", revokeNow, timeout), timeout)
}

// RotateAndForce is Rotate with revokeNow, and also revokes the old tokens that
// are still in use.
func (c Control) RotateAndForce(ctx context.Context, timeout time.Duration) (*Rotation, error) {
	return ask[*Rotation](ctx, c, http.MethodPost, fmt.Sprintf("/rotate?revoke-now=true&force=true&timeout=%dns", timeout), timeout)
}

func ask[T any](ctx context.Context, c Control, method, path string, work time.Duration) (out T, err error) {
	ctx, cancel := context.WithTimeout(ctx, work+answerWithin)
	defer cancel()
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (conn net.Conn, err error) {
		err = atSocket(c.StateDir, func(address string) (err error) {
			conn, err = new(net.Dialer).DialContext(ctx, "unix", address)
			return err
		})
		return conn, err
	}}
	req, err := http.NewRequestWithContext(ctx, method, "http://regkeep"+path, nil)
	if err != nil {
		return out, err
	}
	resp, err := transport.RoundTrip(req)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ENOTDIR):
		return out, fmt.Errorf("%w with state directory %s; start it, or give its -state-dir or -config", ErrNotRunning, c.StateDir)
	case errors.Is(err, fs.ErrPermission):
		return out, fmt.Errorf("no permission to use %s; run this as the regkeep agent's user, or as root", c.StateDir)
	case err != nil:
		return out, fmt.Errorf("ask the regkeep agent in %s: %w", c.StateDir, err)
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode != http.StatusOK {
		message, _ := io.ReadAll(resp.Body)
		return out, errors.New(strings.TrimSpace(string(message)))
	}
	err = json.NewDecoder(resp.Body).Decode(&out)
	return out, err
}
