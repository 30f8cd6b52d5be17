package tokens

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

// A node may have hundreds of services with a token each. So that a change to one does not
// write them all, each has a small file of its own. They belong to the leases file's node.
const servicesName = "leases.d"

type serviceFile struct {
	Role   string     `json:"role"`
	Tokens roleTokens `json:"tokens"`
}

// servicePath does not use the service's name, which is text from Consul.
func servicePath(stateDir, role string) string {
	return filepath.Join(stateDir, servicesName, string(secret.New(role).Fingerprint())+".json")
}

// readServices leaves out a file that is damaged. Its leases expire.
func (s *Store) readServices(stateDir string) error {
	files, err := os.ReadDir(filepath.Join(stateDir, servicesName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range files {
		path := filepath.Join(stateDir, servicesName, entry.Name())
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
		var file serviceFile
		if json.Unmarshal(raw, &file) != nil || servicePath(stateDir, file.Role) != path || !file.Tokens.whole() {
			s.log.Warn("a file of leases is damaged, and is not used", "path", path)
			continue
		}
		s.data.Roles[file.Role], s.writtenServices[file.Role] = file.Tokens, raw
	}
	return nil
}

// writeService brings one role's file up to date, if it is not. It needs mu.
func (s *Store) writeService(role string) error {
	if s.path == "" {
		return nil
	}
	path := servicePath(s.dir(), role)
	r, held := s.data.Roles[role]
	if !held {
		if _, written := s.writtenServices[role]; written {
			if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		delete(s.writtenServices, role)
		return nil
	}
	file := serviceFile{role, r.clone()}
	for _, rec := range file.Tokens.all() {
		rec.ParentEnds = time.Time{} // else each renewal of the login would write every file
	}
	raw, err := json.Marshal(file)
	if err != nil || bytes.Equal(raw, s.writtenServices[role]) {
		return err
	}
	s.writtenServices[role] = nil
	if err := s.mayWrite(); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), textfile.Replace(path, raw, textfile.Access{})); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	s.writtenServices[role] = raw
	return nil
}

// sharedRoles returns the roles that are in the leases file itself. It needs mu.
func (s *Store) sharedRoles() map[string]roleTokens {
	roles := map[string]roleTokens{}
	for role, r := range s.data.Roles {
		if !rolename.IsOfService(role) {
			roles[role] = r
		}
	}
	return roles
}
