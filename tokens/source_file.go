package tokens

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

const (
	// debounce lets a write in place finish, and bounds the work in a busy directory.
	debounce = 25 * time.Millisecond
	// fastPoll stands in while a directory cannot be watched.
	fastPoll = 250 * time.Millisecond
	// slowPoll covers file systems that send no events.
	slowPoll = 3 * time.Second
)

// File returns a source that follows a file which someone else keeps current.
func File(path string) Source { return fileSource(path) }

type fileSource string

func (f fileSource) name() string { return "file " + string(f) }
func (fileSource) issuer() issuer { return nil }

func (f fileSource) watch(ctx context.Context, changed func()) { watchFile(ctx, string(f), changed) }

func (f fileSource) obtain(context.Context) (lease.Lease, error) {
	token, err := secret.ReadFile(string(f))
	if err != nil {
		return lease.Lease{}, fmt.Errorf("cannot read the token file: %w; put a Consul token there, readable by this user", err)
	}
	return unleased(token), nil
}

// watchFile calls changed once at the start, and then whenever the file's content,
// or the reason why it cannot be read, is another.
func watchFile(ctx context.Context, path string, changed func()) {
	var last [sha256.Size]byte
	textfile.Watch(ctx, textfile.Timing{Quiet: debounce, MaxDelay: debounce, Poll: fastPoll, SlowPoll: slowPoll},
		func() textfile.Targets { return textfile.FileTargets(path) },
		func() (again bool) {
			content, err := textfile.Read(path, textfile.MaxPEMSize)
			if sum := sha256.Sum256(fmt.Append(content, err)); sum != last {
				last = sum
				changed()
			}
			return true // a new token has the old one's size, and may have its time
		})
}

var fileKind = SourceKind{
	Keys: []SourceKey{{Name: "token-file", IsFile: true, Help: "follow the {name} token in `FILE`"}},
	open: func(_ string, args []string, _ Issuers) Source { return File(args[0]) },
}
