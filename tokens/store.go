package tokens

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	storeName   = "leases.json"
	storeFormat = 1
)

// Store is the leases file: the tokens of every role and an issuer's login.
// Changes are made in memory first, so a failed write loses nothing while the
// process lives. The caller keeps other processes out.
type Store struct {
	path string // empty for a store that is only in memory
	log  hclog.Logger
	// suspected wakes WatchEnded.
	suspected wait.Signal
	// loginLock is the vault.Config.LoginLock of every session on this store.
	loginLock chan struct{}

	mu   sync.Mutex
	data contents
	// files has what was last written or read, and due what differs from that. Both are by role, or mainFile.
	files map[string]storedFile
	due   map[string]bool
	// justEnded has, by role, the ended tokens that the leases file lacks.
	justEnded map[string][]endedToken
	mints     map[string]*mintCall // by role

	// inherited says that Bind must drop the roles if the file is another node's.
	// It is false if the file had no Consul tokens: the roles are then this process's.
	inherited bool
	// withheld hides the stored login until Bind. Without a Consul token, the node's
	// name cannot be asked for before the login is needed.
	withheld bool

	hold func() error // see WriteOnlyIf
}

type contents struct {
	Format int                   `json:"format"`
	Node   string                `json:"node,omitzero"`
	Login  json.RawMessage       `json:"login,omitempty"` // only its issuer can decode it
	Roles  map[string]roleTokens `json:"roles,omitempty"`

	Ended       []endedToken `json:"ended,omitempty"` // oldest first
	AskAllEnded bool         `json:"ask_all_ended,omitzero"`
}

func emptyContents() contents { return contents{Format: storeFormat, Roles: map[string]roleTokens{}} }

func memoryStore() *Store {
	return &Store{
		log: hclog.NewNullLogger(), suspected: wait.NewSignal(), loginLock: make(chan struct{}, 1),
		data: emptyContents(), mints: map[string]*mintCall{}, hold: func() error { return nil },
		files: map[string]storedFile{}, due: map[string]bool{}, justEnded: map[string][]endedToken{},
	}
}

// dir returns "" for a store that is only in memory.
func (s *Store) dir() string {
	if s.path == "" {
		return ""
	}
	return filepath.Dir(s.path)
}

func (s *Store) setAside(why string) error {
	suffix := fmt.Sprintf(".%s-%s", why, time.Now().UTC().Format("20060102T150405.000000000Z"))
	// The roles' files go first: only the leases file says whose they are.
	for _, path := range []string{filepath.Join(s.dir(), rolesName), s.path} {
		if err := os.Rename(path, path+suffix); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("set aside the leases file (%s): %w", why, err)
		}
	}
	clear(s.files)
	for role := range s.data.Roles {
		s.due[role] = true
	}
	s.log.Warn("set the leases file aside; its leases are neither used nor revoked", "why", why, "path", s.path+suffix)
	return nil
}

// Node returns the name of the node that owns the file, or "" if none does.
func (s *Store) Node() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.data.Node
}

// Roles returns the roles that have tokens, or are waiting for one.
func (s *Store) Roles() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	roles := slices.AppendSeq(slices.Collect(maps.Keys(s.data.Roles)), maps.Keys(s.mints))
	slices.Sort(roles)
	return slices.Compact(roles)
}

// Tokens returns the stored Consul tokens, current ones first.
func (s *Store) Tokens() []secret.Token {
	s.mu.Lock()
	defer s.mu.Unlock()
	var current, others []*tokenRecord
	// In reverse, registration comes before cleanup.
	for _, role := range slices.Backward(slices.Sorted(maps.Keys(s.data.Roles))) {
		r := s.data.Roles[role]
		if r.Current != nil {
			current = append(current, r.Current)
		}
		others = append(others, r.all()...)
	}
	var list []secret.Token
	listed := map[secret.Token]bool{}
	for _, rec := range append(current, others...) {
		if !listed[rec.Token.Token] {
			list, listed[rec.Token.Token] = append(list, rec.Token.Token), true
		}
	}
	return list
}

// TokensOf returns the stored Consul tokens of one role, the current one first.
func (s *Store) TokensOf(role string) (list []secret.Token) {
	r := s.role(role)
	for _, rec := range r.all() {
		list = append(list, rec.Token.Token)
	}
	return list
}

// HasVaultLeases reports whether any stored token has a lease in Vault. If names are given, only theirs count.
func (s *Store) HasVaultLeases(names ...string) bool {
	return slices.ContainsFunc(s.Roles(), func(role string) bool {
		if len(names) > 0 && !slices.Contains(names, rolename.Block(role)) {
			return false
		}
		r := s.role(role)
		return slices.ContainsFunc(r.all(), func(rec *tokenRecord) bool { return rec.leased() && rec.issuerName() == unnamedIssuer })
	})
}

// Bind records node as the owner. If another node owns the file, as in a
// cloned image, it is set aside and nothing in it is used or revoked. Call it
// before any Keeper is made or any issuer is run, unless Tokens is empty.
// If only the write fails the store is bound all the same, and keepers retry.
func (s *Store) Bind(node string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.data.Node != "" && !strings.EqualFold(s.data.Node, node) {
		if err := s.setAside("other-node"); err != nil {
			return err
		}
		if s.inherited {
			s.data = emptyContents()
		} else if s.withheld {
			s.data.Login = nil
		}
	}
	s.data.Node, s.withheld, s.inherited = node, false, true
	return s.write()
}

// Discard forgets every token, the login and the owner, and revokes nothing.
// It keeps the ended tokens, since a restored snapshot may be why the others died.
func (s *Store) Discard() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	ended := s.data.Ended
	s.data, s.inherited, s.withheld = emptyContents(), false, false
	s.data.Ended, s.data.AskAllEnded = ended, len(ended) > 0
	clear(s.files)
	if s.path == "" {
		return nil
	}
	if err := s.hold(); err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(filepath.Join(s.dir(), rolesName)), s.write())
}

func (s *Store) role(role string) roleTokens {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.data.Roles[role]
	return r.clone()
}

// holds reports whether any role has a token.
func (s *Store) holds(token secret.Token) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.data.Roles {
		if slices.ContainsFunc(r.all(), func(rec *tokenRecord) bool { return rec.Token.Token == token }) {
			return true
		}
	}
	return false
}

// saveRole also writes whatever an earlier call failed to.
func (s *Store) saveRole(role string, r *roleTokens) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch old, held := s.data.Roles[role]; {
	case r.empty() && held:
		delete(s.data.Roles, role)
		s.due[role] = true
	case !r.empty() && !old.equal(r):
		s.data.Roles[role] = r.clone()
		if !old.storedAlike(r) {
			s.due[role] = true
		}
	}
	return s.flush(role)
}

// login returns nil if there is none, or it is withheld.
func (s *Store) login() json.RawMessage {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.withheld {
		return nil
	}
	return s.data.Login
}

// saveLogin carries the login's end over to its leases, so that their keepers find nothing more to write.
func (s *Store) saveLogin(login json.RawMessage, parent lease.Parent) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.data.Login, s.withheld = login, false
	for _, r := range s.data.Roles {
		for _, rec := range r.all() {
			if rec.Parent != "" && rec.Parent == parent.ID {
				rec.ParentEnds = parent.Term.Ends
			}
		}
	}
	return s.write()
}
