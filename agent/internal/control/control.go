// Package control is the socket in the state directory through which commands talk to
// the daemon, as JSON over HTTP. Only the daemon's user and root can open it.
package control

import (
	"bytes"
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
	"strings"
	"syscall"
	"time"
)

const socketName = "control.sock"

// Path returns the socket's file.
func Path(stateDir string) string { return filepath.Join(stateDir, socketName) }

// atSocket calls f with an address of the control socket. A path too long for a
// socket address is reached through the open directory.
func atSocket(stateDir string, f func(address string) error) error {
	const maxSocketPath = 100
	if path, err := filepath.Abs(Path(stateDir)); err == nil && len(path) <= maxSocketPath {
		return f(path)
	}
	dir, err := os.Open(stateDir)
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	return f(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), socketName))
}

// listen replaces any old socket: the caller holds the directory's lock.
func listen(stateDir string) (listener net.Listener, err error) {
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

// Answer sends a value, or the error.
func Answer[T any](w http.ResponseWriter, value T, err error) {
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	_ = json.NewEncoder(w).Encode(value) // the caller has gone
}

// ErrNotRunning is returned by Ask if no daemon listens.
var ErrNotRunning = errors.New("no regkeep agent is running")

// answerWithin is how long the daemon may take beyond the work itself.
const answerWithin = 10 * time.Second

func dial(ctx context.Context, stateDir string) (conn net.Conn, err error) {
	if _, err := os.Lstat(Path(stateDir)); errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		if err := awaitLostSocket(ctx, stateDir); err != nil {
			return nil, err
		}
	}
	err = atSocket(stateDir, func(address string) (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", address)
		return err
	})
	return conn, err
}

// Ask sends one request, whose work may take as long as given.
func Ask[T any](ctx context.Context, stateDir, method, path string, work time.Duration) (T, error) {
	return Send[T](ctx, stateDir, method, path, nil, work)
}

// Send is Ask with a body.
func Send[T any](ctx context.Context, stateDir, method, path string, body []byte, work time.Duration) (out T, err error) {
	ctx, cancel := context.WithTimeout(ctx, work+answerWithin)
	defer cancel()
	transport := &http.Transport{DisableKeepAlives: true}
	transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx, stateDir) }
	req, err := http.NewRequestWithContext(ctx, method, "http://regkeep"+path, bytes.NewReader(body))
	if err != nil {
		return out, err
	}
	resp, err := transport.RoundTrip(req)
	switch {
	case errors.Is(err, errSocketLost):
		return out, fmt.Errorf("%w, and it cannot make %s again; make that directory, owned by its user, "+
			"or restart it if it has its own view of the file system, as under systemd", errSocketLost, stateDir)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ENOTDIR):
		return out, fmt.Errorf("%w with state directory %s; start it, or give its -state-dir or -config", ErrNotRunning, stateDir)
	case errors.Is(err, fs.ErrPermission):
		return out, fmt.Errorf("%s: %w; run this as the regkeep agent's user, or as root", stateDir, fs.ErrPermission)
	case err != nil:
		return out, fmt.Errorf("ask the regkeep agent in %s: %w", stateDir, err)
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode == http.StatusNotFound {
		return out, errors.New("the running daemon is older than this command; restart it")
	}
	if resp.StatusCode != http.StatusOK {
		message, _ := io.ReadAll(resp.Body)
		return out, errors.New(strings.TrimSpace(string(message)))
	}
	err = json.NewDecoder(resp.Body).Decode(&out)
	return out, err
}
