package intent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
)

// ErrLocked is returned by Lock while another daemon uses the directory.
var ErrLocked = errors.New("another regkeep agent is using it")

const lockName = "lock"

// DirLock keeps other daemons out of a state directory. It is safe for concurrent use.
type DirLock struct {
	dir string

	mu sync.Mutex
	// The directory itself is locked, so that deleting the file lets nobody in. The file is
	// what earlier releases lock.
	folder, file *os.File
}

// Lock makes the state directory, private to its owner, and keeps other daemons
// out until the result is closed or the process ends.
//
// A directory that holds anything but regkeep's state never has its mode changed.
// It is refused, unless it is private already or regkeep has used it before.
func Lock(stateDir string) (*DirLock, error) {
	l := &DirLock{dir: stateDir}
	if err := l.Hold(); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// Hold makes and locks the directory again if it, or its lock, has been removed or replaced.
// After an error nothing may be written there, since it may be another daemon's.
func (l *DirLock) Hold() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	path := filepath.Join(l.dir, lockName)
	if isAt(l.folder, l.dir) && isAt(l.file, path) {
		return nil
	}
	if err := os.MkdirAll(l.dir, 0o700); err != nil {
		return err
	}
	if err := makePrivate(l.dir); err != nil {
		return err
	}
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	// A network file system may be unable to lock a directory. The file is enough there.
	if err := l.relock(&l.folder, l.dir, os.O_RDONLY); errors.Is(err, ErrLocked) {
		return err
	}
	err := l.relock(&l.file, path, os.O_RDWR|os.O_CREATE)
	if errors.Is(err, syscall.EROFS) && l.relock(&l.file, path, os.O_RDONLY) == nil {
		return nil // the stored leases can still be renewed
	}
	return err
}

// relock replaces a locked file by the one that is at its path, if that is another.
func (l *DirLock) relock(held **os.File, path string, flags int) error {
	if isAt(*held, path) {
		return nil
	}
	f, err := os.OpenFile(path, flags, 0o600)
	if err != nil {
		return err
	}
	if err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		_ = f.Close()
		if errors.Is(err, syscall.EWOULDBLOCK) {
			err = ErrLocked
		}
		return fmt.Errorf("%s: %w", l.dir, err)
	}
	_ = (*held).Close() // it may be nil
	*held = f
	return nil
}

// isAt reports whether an open file, which may be nil, is the one at a path.
func isAt(f *os.File, path string) bool {
	open, err := f.Stat()
	if err != nil {
		return false
	}
	there, err := os.Stat(path)
	return err == nil && os.SameFile(open, there)
}

// Close lets other daemons in.
func (l *DirLock) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var err error
	for _, f := range []*os.File{l.file, l.folder} {
		if f != nil {
			err = errors.Join(err, f.Close())
		}
	}
	return err
}

func makePrivate(dir string) error {
	info, err := os.Stat(dir)
	switch {
	case err != nil:
		return err
	case info.Mode()&os.ModeSticky != 0: // such as /tmp
		return fmt.Errorf("%s is shared with other users", dir)
	case info.Mode().Perm() == 0o700:
		return nil
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	used, foreign := false, ""
	for _, entry := range entries {
		if isState(entry) {
			used = true
		} else if entry.Name() != "lost+found" { // the top of a volume of its own has one
			foreign = entry.Name()
		}
	}
	switch {
	case foreign == "":
		return os.Chmod(dir, 0o700)
	case used:
		return nil // each file of the state is private by its own mode
	}
	return fmt.Errorf("%s is open to other users and holds other things, such as %q, so it is left as it is (if it is for regkeep alone, chmod it to 700)", dir, foreign)
}

// isState reports whether regkeep made a directory's entry. The type matters:
// /run and /var have a directory or a link named lock.
func isState(entry fs.DirEntry) bool {
	name := entry.Name()
	switch name {
	case "control.sock":
		return entry.Type() == fs.ModeSocket
	case "leases.d":
		return entry.IsDir()
	}
	prefixes := []string{
		fileName, "last-good-settings.json", "leases.json", "refused-login-", "regkeep-undo-", "unwrapped-secret-id.json",
	}
	return entry.Type().IsRegular() && (name == lockName || slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) }))
}
