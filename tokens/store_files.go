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
	"strings"
	"time"

	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

// A node may have hundreds of tokens. So that a change to one does not write them all, a role can
// have a small file of its own, which beats what the leases file says of it. A service always has
// one. A name has one from its first change until the store is closed, unless there are only a few.
// These files belong to the leases file's node.
const (
	rolesName = "leases.d"
	fewRoles  = 8
	// mainFile stands for the leases file itself where files are named by their role.
	mainFile = ""
)

type roleFile struct {
	Role   string       `json:"role"`
	Tokens roleTokens   `json:"tokens"`
	Ended  []endedToken `json:"ended,omitempty"` // see Store.justEnded
}

type storedFile struct {
	text []byte         // nil if it is not known, as after a failed write
	seen textfile.Stamp // how it looked when Mend last found that text
}

// rolePath does not use a service's name, which is text from Consul.
func rolePath(stateDir, role string) string {
	if role == mainFile {
		return filepath.Join(stateDir, storeName)
	}
	return filepath.Join(stateDir, rolesName, string(secret.New(role).Fingerprint())+".json")
}

// readRoleFiles leaves out a file that is damaged. Its leases expire.
func (s *Store) readRoleFiles(stateDir string) error {
	files, err := os.ReadDir(filepath.Join(stateDir, rolesName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	inMainFile := len(s.data.Ended)
	for _, entry := range files {
		path := filepath.Join(stateDir, rolesName, entry.Name())
		if !entry.Type().IsRegular() {
			continue
		}
		if strings.HasPrefix(entry.Name(), ".") { // a write that is under way, or that a crash cut short
			if s.path != "" {
				_ = os.Remove(path) // it is tried again at the next start
			}
			continue
		}
		raw, err := readStoreFile(path)
		if errors.Is(err, fs.ErrNotExist) { // a running daemon has just removed it
			continue
		}
		if err != nil {
			return err
		}
		var file roleFile
		if json.Unmarshal(raw, &file) != nil || rolePath(stateDir, file.Role) != path || !file.Tokens.whole() {
			s.log.Warn("a file of leases is damaged, and is not used", "path", path)
			continue
		}
		ended := slices.DeleteFunc(file.Ended, func(e endedToken) bool { return s.endedIndex(e.Token.Token) >= 0 })
		s.data.Roles[file.Role], s.files[file.Role] = file.Tokens, storedFile{text: raw}
		s.data.Ended, s.justEnded[file.Role] = append(s.data.Ended, ended...), ended
	}
	slices.SortFunc(s.data.Ended[inMainFile:], func(a, b endedToken) int { return a.Gone.Compare(b.Gone) })
	return nil
}

// flush writes what is due for a role. Like the methods below, it needs mu.
func (s *Store) flush(role string) error {
	_, hasFile := s.files[role]
	r, held := s.data.Roles[role]
	ownFile := role != mainFile && (hasFile || rolename.IsOfService(role) || len(s.data.Roles) > fewRoles)
	if !s.due[role] && (ownFile || !s.due[mainFile]) {
		return nil
	}
	// The leases file may have an old copy of a role that has gone, and takes over its ended tokens.
	if !ownFile || !held || len(s.justEnded[role]) > endedPerRole {
		if err := s.write(); err != nil {
			return err
		}
	}
	if !ownFile || !held {
		return s.removeFile(role)
	}
	file := roleFile{role, r.clone(), s.justEnded[role]}
	for _, rec := range file.Tokens.all() {
		rec.ParentEnds = time.Time{} // a renewal of the login does not write this file
	}
	raw, err := json.Marshal(file)
	if err != nil {
		return err
	}
	return s.writeFile(role, raw)
}

// write brings the leases file up to date, if it is not.
func (s *Store) write() error {
	data := s.data
	data.Roles = maps.Clone(data.Roles)
	maps.DeleteFunc(data.Roles, func(role string, _ roleTokens) bool {
		return rolename.IsOfService(role) || s.files[role].text != nil
	})
	raw, err := json.Marshal(data)
	if err == nil {
		err = s.writeFile(mainFile, raw)
	}
	if err == nil {
		clear(s.justEnded)
	}
	return err
}

func (s *Store) writeFile(role string, text []byte) error {
	if path := rolePath(s.dir(), role); s.path != "" && !bytes.Equal(text, s.files[role].text) {
		s.files[role], s.due[role] = storedFile{}, true // the rename may happen even if there is an error
		if err := s.hold(); err != nil {
			return fmt.Errorf("write %s: %w", path, err)
		}
		if role != mainFile {
			if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
				return fmt.Errorf("write %s: %w", path, err)
			}
		}
		if err := textfile.Replace(path, text, textfile.Access{}); err != nil {
			return fmt.Errorf("write %s: %w", path, err)
		}
		s.files[role] = storedFile{text: text}
	}
	delete(s.due, role)
	return nil
}

// removeFile is for a role that is up to date in the leases file.
func (s *Store) removeFile(role string) error {
	if _, hasFile := s.files[role]; hasFile && role != mainFile {
		if err := s.hold(); err != nil {
			return err
		}
		if err := os.Remove(rolePath(s.dir(), role)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		delete(s.files, role)
	}
	delete(s.due, role)
	return nil
}

// gatherNames puts every name back in the leases file. An earlier release reads a name's own file,
// but never writes it.
func (s *Store) gatherNames() error {
	names := slices.DeleteFunc(slices.Collect(maps.Keys(s.files)), func(role string) bool {
		return role == mainFile || rolename.IsOfService(role)
	})
	for _, name := range names {
		s.files[name] = storedFile{}
	}
	if len(names)+len(s.justEnded) == 0 {
		return nil
	}
	if err := s.write(); err != nil {
		return err
	}
	for _, name := range names {
		if err := s.removeFile(name); err != nil {
			return err
		}
	}
	return nil
}
