package gateway

import (
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

const (
	minKeyLength = 16
	maxKeyFile   = 64 << 10
)

// comment matches a comment to the end of its line, and a line of punctuation such as "-----".
// All the usual marks count, or a key behind one of them would be a key that is easy to guess.
var comment = regexp.MustCompile(`(^|[\s\p{Z}])(#|;|//).*|^[[:punct:]]{3,}$`)

// Keys are the digests of the keys in a key file. Digests have one length, so
// comparing them shows nothing of a key's.
type Keys [][sha256.Size]byte

// ReadKeys reads a file with one key on each line. Comments and blank lines are skipped.
// One bad line spoils the file, which may be some other file altogether. Errors never quote it.
func ReadKeys(path string) (Keys, error) {
	text, err := textfile.Read(path, maxKeyFile)
	if err != nil {
		return nil, err
	}
	parsed, err := ParseKeys(path, text)
	var keys Keys
	for _, key := range parsed {
		keys = append(keys, digestOf(key.Reveal()))
	}
	return keys, err
}

// ParseKeys returns the keys themselves, from the text of the file at path.
func ParseKeys(path string, text []byte) (keys []secret.Token, err error) {
	for i, line := range strings.Split(string(text), "\n") {
		key, err := secret.Parse(comment.ReplaceAllString(strings.TrimSpace(line), ""))
		switch {
		case errors.Is(err, secret.ErrEmpty):
		case err != nil:
			return nil, fmt.Errorf("%s, line %d: the key has spaces or non-ASCII characters; a comment begins with #", path, i+1)
		case strings.Contains(key.Reveal(), ","):
			return nil, fmt.Errorf("%s, line %d: the key has a comma", path, i+1)
		case len(key.Reveal()) < minKeyLength:
			return nil, fmt.Errorf("%s, line %d: the key is shorter than %d characters", path, i+1, minKeyLength)
		default:
			keys = append(keys, key)
		}
	}
	if len(keys) == 0 {
		return nil, fmt.Errorf("%s holds no key", path)
	}
	return keys, nil
}

func digestOf(key string) [sha256.Size]byte { return sha256.Sum256([]byte(key)) }

func (k Keys) has(value string) bool { return k.hasDigest(digestOf(value)) }

// hasDigest takes the same time whichever key matches, if any.
func (k Keys) hasDigest(digest [sha256.Size]byte) bool {
	found := 0
	for _, key := range k {
		found |= subtle.ConstantTimeCompare(key[:], digest[:])
	}
	return found == 1
}

func (k Keys) without(other Keys) Keys {
	return slices.DeleteFunc(slices.Clone(k), func(digest [sha256.Size]byte) bool {
		return slices.Contains(other, digest)
	})
}

const (
	// rereadAfter catches a rewrite that leaves the file's size and time as they were.
	rereadAfter = time.Second
	// maxFormerKeys bounds what is remembered of one file. An older key is like any unknown token.
	maxFormerKeys = 64
)

// keyring follows the key file. It looks at the file for each request, so that a key
// works as soon as it has been written, and stops as soon as it has been taken out.
type keyring struct {
	mu   sync.Mutex
	file textfile.Reloader[Keys]
	last reading
	// refused says when a caller was last refused for each of the former keys.
	refused map[[sha256.Size]byte]time.Time
}

// reading is what a key file held at one moment. Its slices are replaced, never changed.
type reading struct {
	keys Keys
	err  error // why there are none
	// former has the keys that the file held earlier and holds no longer, oldest first.
	former Keys
	// lostKey is when the file was last found to lack a key that it had held.
	lostKey time.Time
}

// read returns no keys for a file that is missing or bad, or if there is no path.
func (k *keyring) read(path string) reading {
	k.mu.Lock()
	defer k.mu.Unlock()
	now := reading{former: k.last.former, lostKey: k.last.lostKey}
	if path != "" {
		_, now.err = k.file.Refresh([]string{path}, func() (Keys, error) { return ReadKeys(path) })
		if now.err == nil {
			now.keys = k.file.Value()
		}
	}
	if !slices.Equal(now.keys, k.last.keys) {
		lost := k.last.keys.without(now.keys)
		if len(lost) > 0 {
			now.lostKey = time.Now()
		}
		former := now.former.without(now.keys)
		now.former = slices.Concat(former[max(0, len(former)-maxFormerKeys):], lost)
	}
	k.last = now
	return now
}

// noteRefusal records that a caller was refused for a key, if the file has held that key.
func (k *keyring) noteRefusal(digest [sha256.Size]byte) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.last.former.hasDigest(digest) {
		k.refused[digest] = time.Now()
	}
}

// latelyRefused returns the former keys for which a caller was refused within refusedFor.
func (k *keyring) latelyRefused() Keys {
	k.mu.Lock()
	defer k.mu.Unlock()
	maps.DeleteFunc(k.refused, func(_ [sha256.Size]byte, at time.Time) bool { return time.Since(at) >= refusedFor })
	return slices.Collect(maps.Keys(k.refused))
}
