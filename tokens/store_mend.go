package tokens

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// WriteOnlyIf has hold called before each write. If it fails, so does the write.
func (s *Store) WriteOnlyIf(hold func() error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hold = hold
}

// mayWrite needs mu.
func (s *Store) mayWrite() error {
	if s.hold == nil {
		return nil
	}
	return s.hold()
}

// Mend writes anew each file of leases that something else has deleted or changed, and returns
// their paths. What it finds in their place is set aside. While all is well it only looks.
func (s *Store) Mend() (rewritten []string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.mayWrite(); err != nil || s.path == "" {
		return nil, err
	}
	roles := slices.Sorted(maps.Keys(s.writtenServices))
	paths := []string{s.path}
	for _, role := range roles {
		paths = append(paths, servicePath(s.dir(), role))
	}
	_, err = s.verified.Refresh(paths, func() (struct{}, error) {
		var errs []error
		// check forgets what was written to a file that no longer holds it.
		check := func(path string, holds func(raw []byte) bool, forget func()) {
			raw, err := readStoreFile(path)
			if (err == nil || errors.Is(err, fs.ErrNotExist)) && holds(raw) {
				makePrivate(path)
			} else if err := s.setFileAside(path); err != nil {
				errs = append(errs, err)
			} else {
				forget()
				rewritten = append(rewritten, path)
			}
		}
		if s.written != nil { // else a write has failed, and is due in any case
			check(s.path, s.isWritten, func() { s.written = nil })
		}
		errs = append(errs, s.writeIfDue())
		for i, role := range roles {
			if written := s.writtenServices[role]; written != nil {
				holds := func(raw []byte) bool { return bytes.Equal(raw, written) }
				check(paths[i+1], holds, func() { s.writtenServices[role] = nil })
			}
			if s.writtenServices[role] == nil {
				errs = append(errs, s.writeService(role))
			}
		}
		// With hundreds of files, one cause is enough.
		if i := slices.IndexFunc(errs, func(err error) bool { return err != nil }); i >= 0 {
			return struct{}{}, errs[i]
		}
		return struct{}{}, nil
	})
	return rewritten, err
}

func (s *Store) writeIfDue() error {
	if s.written != nil {
		return nil
	}
	return s.write()
}

// isWritten reports whether the leases file's text, which is nil if there is no file, means what
// the store last wrote or read. An earlier release may have spelled it otherwise.
func (s *Store) isWritten(raw []byte) bool {
	if bytes.Equal(raw, s.written) {
		return true
	}
	data := emptyContents()
	if raw != nil {
		var err error
		data, err = decodeContents(raw)
		if err != nil {
			return false
		}
	}
	again, err := json.Marshal(data)
	return err == nil && bytes.Equal(again, s.written)
}

// setFileAside moves a file to the state directory itself, where no start reads it.
func (s *Store) setFileAside(path string) error {
	aside := s.path + ".damaged-" + time.Now().UTC().Format("20060102T150405.000000000Z")
	if path != s.path {
		aside += "-" + filepath.Base(path)
	}
	if err := os.Rename(path, aside); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("set aside a file of leases that was changed: %w", err)
	}
	return nil
}

func makePrivate(path string) {
	if info, err := os.Stat(path); err == nil && info.Mode().Perm() != 0o600 {
		_ = os.Chmod(path, 0o600) // a read-only disk is reported by the next write
	}
}
