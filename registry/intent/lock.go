package intent

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
)

// ErrLocked is returned by Lock while another daemon uses the directory.
var ErrLocked = errors.New("another regkeep agent is using it")

// Lock makes the state directory, private to its owner, and keeps other daemons
// out until the result is closed or the process ends. The lock has a file of its
// own because the log may be set aside.
func Lock(stateDir string) (io.Closer, error) {
	if err := os.MkdirAll(stateDir, 0o700); err != nil {
		return nil, err
	}
	// A shared directory such as /tmp is not regkeep's to close.
	if info, err := os.Stat(stateDir); err == nil && info.Mode()&os.ModeSticky != 0 {
		return nil, fmt.Errorf("%s is shared with other users", stateDir)
	} else if err == nil && info.Mode().Perm() != 0o700 {
		if err := os.Chmod(stateDir, 0o700); err != nil {
			return nil, err
		}
	}
	f, err := os.OpenFile(filepath.Join(stateDir, "lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		_ = f.Close()
		if errors.Is(err, syscall.EWOULDBLOCK) {
			err = ErrLocked
		}
		return nil, fmt.Errorf("%s: %w", stateDir, err)
	}
	return f, nil
}
