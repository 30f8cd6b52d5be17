package tokens

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"regkeep/tokens/textfile"
)

// WriteOnlyIf has hold called before each write. If it fails, so does the write.
func (s *Store) WriteOnlyIf(hold func() error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hold = hold
}

// Mend writes anew each file of leases that something else has deleted or changed, and returns
// their paths. What it finds in their place is set aside. While all is well it only looks.
func (s *Store) Mend() (rewritten []string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.hold(); err != nil {
		return nil, err
	}
	for _, role := range slices.Sorted(maps.Keys(s.files)) {
		file, path := s.files[role], rolePath(s.dir(), role)
		now := textfile.Stat(path)
		if file.text == nil || now == file.seen {
			continue
		}
		if text, _ := readStoreFile(path); bytes.Equal(text, file.text) {
			makePrivate(path)
			s.files[role] = storedFile{text, now}
		} else if failure := s.setFileAside(path); failure != nil {
			err = cmp.Or(err, failure) // with hundreds of files, one cause is enough
		} else {
			s.files[role], s.due[role], rewritten = storedFile{}, true, append(rewritten, path)
		}
	}
	for _, role := range slices.Sorted(maps.Keys(s.due)) {
		err = cmp.Or(err, s.flush(role))
	}
	return rewritten, err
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
