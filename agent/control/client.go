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
	"strings"
	"syscall"
	"time"
)

// Client talks to the daemon that owns a state directory.
type Client struct{ StateDir string }

// ErrNotRunning is returned if no daemon listens.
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

// ask sends one request, whose work may take as long as given.
func ask[Reply, Request any](
	ctx context.Context, c Client, route string, request Request, work time.Duration,
) (out Reply, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return out, err
	}
	stateDir := c.StateDir
	method, path, _ := strings.Cut(route, " ")
	path += fmt.Sprintf("?timeout=%dns", work)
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
		return out, fmt.Errorf("%w with state directory %s; start it, or give its -state-dir or -config",
			ErrNotRunning, stateDir)
	case errors.Is(err, fs.ErrPermission):
		return out, fmt.Errorf("%s: %w; run this as the regkeep agent's user, or as root", stateDir, fs.ErrPermission)
	case err != nil:
		return out, fmt.Errorf("ask the regkeep agent in %s: %w", stateDir, err)
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode == http.StatusNotFound {
		return out, errors.New("the running daemon is of another version than this command; restart it")
	}
	if resp.StatusCode != http.StatusOK {
		message, _ := io.ReadAll(resp.Body)
		return out, errors.New(strings.TrimSpace(string(message)))
	}
	err = json.NewDecoder(resp.Body).Decode(&out)
	return out, err
}
