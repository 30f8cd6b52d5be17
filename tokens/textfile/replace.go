package textfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// Access says who may read a file. The zero value is its writer alone.
type Access struct {
	User  *int // who owns it in place of the writer
	Group *int // who may read it too
}

func (a Access) mode() fs.FileMode {
	if a.Group != nil {
		return 0o640
	}
	return 0o600
}

// Correct mends a file's owner, group and mode, as far as they are wrong.
func (a Access) Correct(path string) error {
	// The directory may be another user's, who could have put a link or a pipe there.
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	return a.apply(f)
}

func (a Access) apply(f *os.File) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	stat, _ := info.Sys().(*syscall.Stat_t)
	if a.User != nil && int(stat.Uid) != *a.User {
		if err := f.Chown(*a.User, -1); err != nil {
			return fmt.Errorf("give it to the user %d: %w", *a.User, withoutPath(err))
		}
	}
	if a.Group != nil && int(stat.Gid) != *a.Group {
		if err := f.Chown(-1, *a.Group); err != nil {
			return fmt.Errorf("give it the group %d, which this user must be in: %w", *a.Group, withoutPath(err))
		}
	}
	if info.Mode().Perm() != a.mode() {
		return withoutPath(f.Chmod(a.mode()))
	}
	return nil
}

// Replace writes a file that holds a secret, atomically and durably. The temporary
// file is beside it, so that no secret passes through /tmp.
func Replace(path string, data []byte, access Access) error {
	f, err := os.CreateTemp(filepath.Dir(path), temporaryPrefix(path))
	if err != nil {
		return withoutPath(err)
	}
	err = errors.Join(fill(f, data, access), withoutPath(f.Close()))
	if err == nil {
		err = withoutPath(os.Rename(f.Name(), path))
	}
	if err != nil {
		_ = os.Remove(f.Name())
		return err
	}
	// Not every directory can be opened or synced, and the file is in place.
	if dir, err := os.Open(filepath.Dir(path)); err == nil {
		_ = dir.Sync()
		_ = dir.Close()
	}
	return nil
}

// temporaryPrefix is followed by random digits. It does not end with the file's name, so
// that the temporary files of "team1" and "team10" can be told apart.
func temporaryPrefix(path string) string { return "." + filepath.Base(path) + ".new-" }

func fill(f *os.File, data []byte, access Access) error {
	if err := access.apply(f); err != nil {
		return err
	}
	if _, err := f.Write(data); err != nil {
		return withoutPath(err)
	}
	return withoutPath(f.Sync())
}

// withoutPath drops the temporary file's random name from an error.
func withoutPath(err error) error {
	if cause := errors.Unwrap(err); cause != nil {
		return cause
	}
	return err
}

// RemoveLeftovers deletes the temporary files of calls of Replace that a crash cut short.
func RemoveLeftovers(path string) {
	entries, _ := os.ReadDir(filepath.Dir(path))
	for _, e := range entries {
		suffix, ok := strings.CutPrefix(e.Name(), temporaryPrefix(path))
		if ok && strings.Trim(suffix, "0123456789") == "" {
			_ = os.Remove(filepath.Join(filepath.Dir(path), e.Name()))
		}
	}
}
