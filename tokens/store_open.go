package tokens

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/hashicorp/go-hclog"

	"regkeep/tokens/textfile"
)

// ErrNewerFormat is returned by OpenStore for a file that a later regkeep
// wrote. The file is left as it is.
var ErrNewerFormat = errors.New("written by a newer regkeep")

// OpenStore reads the leases file in stateDir, creating the directory if need
// be. A damaged file is set aside; one that cannot be read is an error.
func OpenStore(stateDir string, log hclog.Logger) (*Store, error) {
	if err := os.MkdirAll(stateDir, 0o700); err != nil {
		return nil, fmt.Errorf("create the state directory: %w", err)
	}
	s := memoryStore()
	s.path, s.log = filepath.Join(stateDir, storeName), orQuiet(log)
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
			s.data, s.files[mainFile] = data, storedFile{text: raw}
		} else if err := s.setAside("damaged"); err != nil {
			return nil, err
		}
	}
	textfile.RemoveLeftovers(s.path)
	if err := s.readRoleFiles(stateDir); err != nil {
		return nil, fmt.Errorf("read the leases in leases.d: %w; check their owner and the disk", err)
	}
	s.inherited = len(s.Tokens()) > 0
	s.withheld = !s.inherited
	return s, nil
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
	_ = s.readRoleFiles(stateDir) // what cannot be read is left out
	return s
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
		if !r.whole() {
			return contents{}, errors.New("a record without a token")
		}
	}
	if data.Roles == nil {
		data.Roles = map[string]roleTokens{}
	}
	return data, nil
}
