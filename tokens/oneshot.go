package tokens

import (
	"os"
	"path/filepath"
	"slices"

	"regkeep/tokens/secret"
)

// OneShot is for a command that runs once, perhaps beside the daemon that owns
// stateDir. Call it before the first use. A nil Vault ignores it.
//
// Requests that Vault postpones are then retried, and nothing that the daemon
// holds is accepted as new. A refused login is recorded in stateDir if a daemon
// has used that, and else in the user's cache directory.
func (v *Vault) OneShot(stateDir string) {
	if v == nil {
		return
	}
	v.oneShot, v.daemonDir = true, stateDir
	if _, err := os.Stat(filepath.Join(stateDir, "lock")); err == nil {
		v.refusals.dirs = append(v.refusals.dirs, stateDir)
	}
	if cache, err := os.UserCacheDir(); err == nil {
		v.refusals.dirs = append(v.refusals.dirs, filepath.Join(cache, "regkeep"))
	}
}

// peekStore returns a copy of a daemon's store, which is empty if this user
// cannot read it.
func peekStore(stateDir string) *Store {
	s := memoryStore()
	raw, err := readStoreFile(filepath.Join(stateDir, storeName))
	if err != nil {
		return s
	}
	if data, err := decodeContents(raw); err == nil {
		s.data = data
	}
	return s
}

// daemonHolds reports whether a Consul or Vault token is that of a daemon beside
// this command.
func (v *Vault) daemonHolds(token secret.Token) bool {
	if !v.oneShot {
		return false
	}
	s := peekStore(v.daemonDir)
	l, _ := s.login()
	return l.ID == token.Fingerprint() || slices.Contains(s.Tokens(), token)
}
