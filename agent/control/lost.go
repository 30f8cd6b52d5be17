package control

import (
	"bufio"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"regkeep/tokens/wait"
)

// errSocketLost is returned while a daemon listens on a socket whose file is gone.
var errSocketLost = errors.New("a regkeep agent is running, but its state directory or its socket was deleted")

// mendedWithin is longer than a daemon takes to make its socket again.
const mendedWithin = 5 * time.Second

// awaitLostSocket is for a socket whose file is missing. If a daemon still listens on it, it
// waits for that daemon to make another, and returns errSocketLost if none comes.
func awaitLostSocket(ctx context.Context, stateDir string) error {
	for end := time.Now().Add(mendedWithin); isListening(Path(stateDir)); {
		if _, err := os.Lstat(Path(stateDir)); err == nil {
			return nil
		}
		if time.Now().After(end) || !wait.Sleep(ctx, mendedWithin/50) {
			return errSocketLost
		}
	}
	return nil
}

// isListening asks Linux, which lists a socket under the path that it was made with. Elsewhere it is false.
func isListening(path string) bool {
	const flagsField, acceptsConnections = 3, "00010000"
	path, err := filepath.Abs(path)
	if err != nil {
		return false
	}
	sockets, err := os.Open("/proc/net/unix")
	if err != nil {
		return false
	}
	defer func() { _ = sockets.Close() }()
	for lines := bufio.NewScanner(sockets); lines.Scan(); {
		line := lines.Text()
		if strings.HasSuffix(line, " "+path) && strings.Fields(line)[flagsField] == acceptsConnections {
			return true
		}
	}
	return false
}
