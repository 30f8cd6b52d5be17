package control

import (
	"cmp"
	"errors"
	"io/fs"
	"net"
	"net/http"
	"os"
	"sync"
)

// Socket is the daemon's end of the control socket. It is not safe for concurrent use.
type Socket struct {
	stateDir string
	server   *http.Server
	serving  sync.WaitGroup

	listener net.Listener // nil until the socket has been made
	file     fs.FileInfo
}

// NewSocket returns a Socket that does not listen until Mend is called.
func NewSocket(stateDir string, server *http.Server) *Socket {
	return &Socket{stateDir: stateDir, server: server}
}

// Mend makes the socket if it is not there, or has been replaced. The caller holds the directory's lock.
func (s *Socket) Mend() error {
	if info, ours := s.look(); ours {
		if info.Mode().Perm() == 0o600 {
			return nil
		}
		return os.Chmod(Path(s.stateDir), 0o600)
	}
	return atSocket(s.stateDir, s.listen)
}

// listen replaces any old socket.
func (s *Socket) listen(address string) error {
	_ = os.Remove(address)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: address, Net: "unix"})
	if err != nil {
		return err
	}
	listener.SetUnlinkOnClose(false)
	file, err := os.Lstat(address)
	if err := cmp.Or(err, os.Chmod(address, 0o600)); err != nil {
		return errors.Join(err, listener.Close())
	}
	if s.listener != nil {
		_ = s.listener.Close()
	}
	s.listener, s.file = listener, file
	s.serving.Go(func() { _ = s.server.Serve(listener) }) // it ends when the listener is closed
	return nil
}

func (s *Socket) look() (info fs.FileInfo, ours bool) {
	info, err := os.Lstat(Path(s.stateDir))
	return info, err == nil && s.file != nil && os.SameFile(s.file, info)
}

// Close stops serving, and removes the socket unless it is another daemon's by now.
func (s *Socket) Close() {
	if _, ours := s.look(); ours {
		_ = os.Remove(Path(s.stateDir))
	}
	_ = s.server.Close()
	s.serving.Wait()
}
