// Package control is the socket in the state directory through which commands talk to
// the daemon: the requests and their replies, the Client that sends them, and the Handler that
// takes them to a Daemon. They travel as JSON over HTTP. Only the daemon's user and root can open the socket.
//
// The replies are also what the commands print with -json, so their fields are promised to users.
// The routes are not. One whose request changes its form gets a new path, so that a daemon of
// another version refuses it and does not misread it.
package control

import (
	"fmt"
	"os"
	"path/filepath"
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
