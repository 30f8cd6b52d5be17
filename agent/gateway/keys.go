package gateway

import (
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

const (
	minKeyLength = 16
	maxKeyFile   = 4 << 10
	// rereadAfter catches a rewrite that leaves the file's size and time as they were.
	rereadAfter = time.Second
)

// Keys are the digests of the keys in a key file. Digests have one length, so
// comparing them shows nothing of a key's.
type Keys [][sha256.Size]byte

// ReadKeys reads a file with one key on each line. One bad line spoils the file.
// Errors never quote it.
func ReadKeys(path string) (Keys, error) {
	text, err := textfile.Read(path, maxKeyFile)
	if err != nil {
		return nil, err
	}
	var keys Keys
	for i, line := range strings.Split(string(text), "\n") {
		key, err := secret.Parse(line)
		switch {
		case errors.Is(err, secret.ErrEmpty):
		case err != nil:
			return nil, fmt.Errorf("%s, line %d: the key has spaces or non-ASCII characters", path, i+1)
		case strings.Contains(key.Reveal(), ","):
			return nil, fmt.Errorf("%s, line %d: the key has a comma", path, i+1)
		case len(key.Reveal()) < minKeyLength:
			return nil, fmt.Errorf("%s, line %d: the key is shorter than %d characters", path, i+1, minKeyLength)
		default:
			keys = append(keys, sha256.Sum256([]byte(key.Reveal())))
		}
	}
	if len(keys) == 0 {
		return nil, fmt.Errorf("%s: %w", path, secret.ErrEmpty)
	}
	return keys, nil
}

// has takes the same time whichever key matches, if any.
func (k Keys) has(value string) bool {
	digest, found := sha256.Sum256([]byte(value)), 0
	for _, key := range k {
		found |= subtle.ConstantTimeCompare(key[:], digest[:])
	}
	return found == 1
}

func (k Keys) shareOne(other Keys) bool {
	return slices.ContainsFunc(k, func(digest [sha256.Size]byte) bool { return slices.Contains(other, digest) })
}

// keyring follows the key file. It looks at the file for each request, so that
// a key works as soon as it has been written.
type keyring struct {
	mu   sync.Mutex
	keys textfile.Reloader[Keys]
}

func newKeyring() *keyring { return &keyring{keys: textfile.Reloader[Keys]{MaxAge: rereadAfter}} }

// current returns the keys in force, and why they are not the file's if they are not.
func (k *keyring) current(path string) (Keys, error) {
	if path == "" {
		return nil, nil
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	_, err := k.keys.Refresh([]string{path}, func() (Keys, error) { return ReadKeys(path) })
	return k.keys.Value(), err
}
