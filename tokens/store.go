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
	"sync"
	"time"

	"github.com/google/renameio/v2"
	"github.com/hashicorp/go-hclog"

	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

const (
	storeName   = "leases.json"
	storeFormat = 1
)

// ErrNewerFormat is returned by OpenStore for a file that a later regkeep
// wrote. The file is left as it is.
var ErrNewerFormat = errors.New("written by a newer regkeep")

// Store is the leases file: the tokens of every role and the Vault login.
// Memory holds the truth and the file follows it, so a failed write loses
// nothing while the process lives. The caller keeps other processes out.
type Store struct {
	path string // empty for a store that is only in memory
	log  hclog.Logger
	// suspected wakes WatchEnded.
	suspected signal

	mu      sync.Mutex
	data    contents
	written []byte // the encoding of what the file holds

	// A file without Consul tokens cannot be tied to a node before work starts.
	// Its login is withheld until Bind, and its roles are this process's own.
	inherited bool
	withheld  bool
}

type contents struct {
	Format int             `json:"format"`
	Node   string          `json:"node,omitzero"`
	Login  *login          `json:"login,omitempty"`
	Roles  map[string]ring `json:"roles,omitempty"`

	Ended       []endedToken `json:"ended,omitempty"` // oldest first
	AskAllEnded bool         `json:"ask_all_ended,omitzero"`
}

func emptyContents() contents { return contents{Format: storeFormat, Roles: map[string]ring{}} }

func memoryStore() *Store { return &Store{log: hclog.NewNullLogger(), data: emptyContents()} }

// OpenStore reads the leases file in stateDir, creating the directory if need
// be. A damaged file is set aside; one that cannot be read is an error.
func OpenStore(stateDir string, log hclog.Logger) (*Store, error) {
	if err := os.MkdirAll(stateDir, 0o700); err != nil {
		return nil, fmt.Errorf("create the state directory: %w", err)
	}
	s := &Store{path: filepath.Join(stateDir, storeName), log: orQuiet(log), suspected: newSignal(), data: emptyContents()}
	raw, err := readStoreFile(s.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return nil, fmt.Errorf("read the leases file: %w; check its owner and the disk", err)
	default:
		data, err := decodeContents(raw)
		if errors.Is(err, ErrNewerFormat) {
			return nil, fmt.Errorf("%s: %w; upgrade regkeep or use another state directory", s.path, err)
		}
		if err == nil {
			s.data = data
		} else if err := s.setAside("damaged"); err != nil {
			return nil, err
		}
	}
	removeLeftovers(s.path)
	s.inherited = len(s.Tokens()) > 0
	s.withheld = !s.inherited
	s.written, err = json.Marshal(s.data)
	return s, err
}

// readStoreFile refuses a pipe or a device, which could block for ever.
func readStoreFile(path string) ([]byte, error) { return textfile.Read(path, 16<<20) }

func decodeContents(raw []byte) (contents, error) {
	var head struct{ Format int }
	if err := json.Unmarshal(raw, &head); err != nil {
		return contents{}, err
	}
	if head.Format > storeFormat {
		return contents{}, fmt.Errorf("%w (format %d, and this one reads %d)", ErrNewerFormat, head.Format, storeFormat)
	}
	var data contents
	if err := json.Unmarshal(raw, &data); err != nil {
		return contents{}, err
	}
	if data.Format != storeFormat {
		return contents{}, errors.New("no format version")
	}
	for _, r := range data.Roles {
		if slices.ContainsFunc(r.all(), func(h *held) bool { return h == nil || h.Token.IsZero() }) {
			return contents{}, errors.New("a record without a token")
		}
	}
	if data.Roles == nil {
		data.Roles = map[string]ring{}
	}
	return data, nil
}

func (s *Store) setAside(why string) error {
	aside := fmt.Sprintf("%s.%s-%s", s.path, why, time.Now().UTC().Format("20060102T150405.000000000Z"))
	if err := os.Rename(s.path, aside); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("set aside the leases file (%s): %w", why, err)
	}
	s.written = nil
	s.log.Warn("set the leases file aside; its leases are neither used nor revoked", "why", why, "path", aside)
	return nil
}

// Node returns the name of the node that owns the file, or "" if none does.
func (s *Store) Node() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.data.Node
}

// Roles returns the roles that have tokens.
func (s *Store) Roles() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.data.Roles))
}

// Tokens returns the stored Consul tokens, current ones first.
func (s *Store) Tokens() []secret.Token {
	s.mu.Lock()
	defer s.mu.Unlock()
	var current, others []*held
	// In reverse, registration comes before cleanup.
	for _, role := range slices.Backward(slices.Sorted(maps.Keys(s.data.Roles))) {
		r := s.data.Roles[role]
		if r.Current != nil {
			current = append(current, r.Current)
		}
		others = append(others, r.all()...)
	}
	var list []secret.Token
	for _, h := range append(current, others...) {
		if !slices.Contains(list, h.Token.Token) {
			list = append(list, h.Token.Token)
		}
	}
	return list
}

// Bind records node as the owner. If another node owns the file, as in a
// cloned image, it is set aside and nothing in it is used or revoked. Call it
// before any Keeper is made or Vault.Run is started, unless Tokens is empty.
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
	return s.write()
}

func (s *Store) ring(role string) ring {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.data.Roles[role]
	return r.clone()
}

// saveRing also writes whatever an earlier call failed to.
func (s *Store) saveRing(role string, r *ring) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := r.clone(); len(c.all())+len(c.CutOff) > 0 {
		s.data.Roles[role] = c
	} else {
		delete(s.data.Roles, role)
	}
	return s.write()
}

func (s *Store) login() (login, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.data.Login == nil || s.withheld {
		return login{}, false
	}
	return *s.data.Login, true
}

func (s *Store) saveLogin(l *login) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.data.Login, s.withheld = l, false
	return s.write()
}

// write brings the file up to date, if it is not.
func (s *Store) write() error {
	raw, err := json.Marshal(s.data)
	if err != nil || s.path == "" || bytes.Equal(raw, s.written) {
		return err
	}
	if err := writePrivate(s.path, raw); err != nil {
		s.written = nil // the rename may have happened
		return fmt.Errorf("write %s: %w", s.path, err)
	}
	s.written = raw
	return nil
}

// writePrivate replaces a file atomically and durably, with mode 0600. The
// temporary file is beside it, so that no secret passes through /tmp.
func writePrivate(path string, data []byte) error {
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

// removeLeftovers deletes the temporary files of writes that a crash cut short.
func removeLeftovers(path string) {
	entries, _ := os.ReadDir(filepath.Dir(path))
	for _, e := range entries {
		suffix, ok := strings.CutPrefix(e.Name(), "."+filepath.Base(path))
		if ok && len(suffix) > 9 && strings.Trim(suffix, "0123456789") == "" {
			_ = os.Remove(filepath.Join(filepath.Dir(path), e.Name()))
		}
	}
}
