// Package privatefile writes files that hold secrets.
package privatefile

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"

	"regkeep/tokens/secret"
)

// Token is a token that JSON reveals. It is only for what is passed to Write.
type Token struct{ secret.Token }

// MarshalJSON writes the token in clear.
func (t Token) MarshalJSON() ([]byte, error) { return json.Marshal(t.Reveal()) }

// UnmarshalJSON reads what MarshalJSON wrote.
func (t *Token) UnmarshalJSON(data []byte) error {
	var value string
	err := json.Unmarshal(data, &value)
	t.Token = secret.New(value)
	return err
}

// Write replaces a file atomically and durably, with mode 0600. The
// temporary file is beside it, so that no secret passes through /tmp.
func Write(path string, data []byte) error {
	f, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(0o600))
	if err != nil {
		return withoutPath(err)
	}
	defer func() { _ = f.Cleanup() }()
	if _, err := f.Write(data); err != nil {
		return withoutPath(err)
	}
	if err := f.CloseAtomicallyReplace(); err != nil {
		return withoutPath(err)
	}
	// Not every directory can be opened or synced, and the file is in place.
	if dir, err := os.Open(filepath.Dir(path)); err == nil {
		_ = dir.Sync()
		_ = dir.Close()
	}
	return nil
}

// withoutPath drops the temporary file's random name from an error.
func withoutPath(err error) error {
	if cause := errors.Unwrap(err); cause != nil {
		return cause
	}
	return err
}

// RemoveLeftovers deletes the temporary files of writes that a crash cut short.
func RemoveLeftovers(path string) {
	entries, _ := os.ReadDir(filepath.Dir(path))
	for _, e := range entries {
		suffix, ok := strings.CutPrefix(e.Name(), "."+filepath.Base(path))
		if ok && len(suffix) > 9 && strings.Trim(suffix, "0123456789") == "" {
			_ = os.Remove(filepath.Join(filepath.Dir(path), e.Name()))
		}
	}
}
