package gateway

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"
)

// socketName is the FileDescriptorName of the gateway's systemd socket.
const socketName = "gateway"

// SplitAddress returns the network and the address in a -gateway setting.
func SplitAddress(setting string) (network, address string) {
	if path, ok := strings.CutPrefix(setting, "unix://"); ok {
		return "unix", path
	}
	return "tcp", setting
}

// Listen takes the socket that systemd passed, if there is one, and otherwise
// opens the address. It closes the passed files.
func Listen(setting string, passed []*os.File) (listener net.Listener, err error) {
	switch network, address := SplitAddress(setting); {
	case len(passed) > 0:
		listener, err = inherit(passed)
	case network == "unix":
		listener, err = listenUnix(address)
	default:
		listener, err = net.Listen(network, address)
		if err != nil {
			err = fmt.Errorf("%w; choose a free address", err)
		}
	}
	if err != nil {
		return nil, err
	}
	if tcp, ok := listener.Addr().(*net.TCPAddr); ok && !tcp.IP.IsLoopback() {
		_ = listener.Close()
		return nil, fmt.Errorf("the socket is bound to %s, and the gateway lends out a token; bind it to a loopback address", tcp)
	}
	return listener, nil
}

// takeSocket parts the passed sockets into the one that is bound to an address, and the others.
// One socket unit gives all its sockets the same name.
func takeSocket(passed []*os.File, setting string) (taken, others []*os.File) {
	for _, file := range passed {
		if _, address := SplitAddress(setting); setting != "" && addressOf(file) == address {
			taken = append(taken, file)
		} else {
			others = append(others, file)
		}
	}
	return taken, others
}

// addressOf is "" for a file that is no listening socket.
func addressOf(file *os.File) string {
	listener, err := net.FileListener(file)
	if err != nil {
		return ""
	}
	defer listener.Close() // it is a copy
	return listener.Addr().String()
}

func inherit(passed []*os.File) (net.Listener, error) {
	for _, file := range passed {
		defer file.Close()
	}
	i := slices.IndexFunc(passed, func(f *os.File) bool { return f.Name() == socketName })
	if i < 0 && len(passed) > 1 {
		return nil, fmt.Errorf("systemd passed %d sockets; give one of them FileDescriptorName=%s", len(passed), socketName)
	}
	listener, err := net.FileListener(passed[max(i, 0)])
	if err != nil {
		return nil, fmt.Errorf("the socket from systemd: %w; it must be a ListenStream", err)
	}
	return listener, nil
}

// listenUnix replaces a socket that a crash left behind, and nothing else.
func listenUnix(path string) (net.Listener, error) {
	if info, err := os.Lstat(path); err == nil {
		if info.Mode().Type() != fs.ModeSocket {
			return nil, fmt.Errorf("%s exists and is not a socket; choose another path", path)
		}
		conn, err := net.DialTimeout("unix", path, time.Second)
		if err == nil {
			_ = conn.Close()
		}
		if !errors.Is(err, syscall.ECONNREFUSED) {
			return nil, fmt.Errorf("%s is in use; stop what listens there, or choose another path", path)
		}
		_ = os.Remove(path) // if it stays, Listen says so
	}
	// Linux gives the file the mode of the unbound socket, so it is never open to others.
	private := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = syscall.Fchmod(int(fd), 0o600) })
	}}
	listener, err := private.Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, fmt.Errorf("%w; give a path in a directory that this user may write, or let regkeep.socket hold this one", err)
	}
	if err := os.Chmod(path, 0o600); err != nil {
		_ = listener.Close()
		return nil, err
	}
	return listener, nil
}
