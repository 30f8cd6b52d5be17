package tokens

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
	"regkeep/tokens/wait"
)

// filePoll is how often a file with a credential is examined.
const filePoll = wait.Beat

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
	textfile.Watch(ctx, textfile.Timing{Poll: filePoll, Quiet: 25 * time.Millisecond, Again: 3 * time.Second},
		func() []textfile.Stamp { return []textfile.Stamp{textfile.Stat(path)} },
		func() (again bool) {
			content, err := textfile.Read(path, textfile.MaxPEMSize)
			if sum := sha256.Sum256(fmt.Append(content, err)); sum != last {
				last = sum
				changed()
			}
			return true // a network file system may show the old size and times for a minute
		})
}

var fileKind = SourceKind{
	Keys: []SourceKey{{Name: "token-file", IsFile: true, Help: "follow the {name} token in `FILE`"}},
	open: func(_ string, args []string, _ Issuers) Source { return File(args[0]) },
}
