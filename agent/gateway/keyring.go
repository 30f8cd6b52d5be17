package gateway

import (
	"slices"
	"sync"
	"time"

	"regkeep/tokens/textfile"
)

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

func newKeyring() *keyring { return &keyring{file: textfile.Reloader[Keys]{MaxAge: rereadAfter}} }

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
