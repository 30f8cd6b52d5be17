package gateway

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"regkeep/tokens/textfile"
)

// Named is a key file, and the named token that its keys stand for.
type Named struct {
	Role, KeyFile string
	Tokens        Tokens
}

// lender is a Named with the keys that were last read from its file.
type lender struct {
	Named
	ring *keyring
}

// UseNamed replaces the named tokens that are lent. A key file that is missing or bad grants
// nothing until it is mended, and KeyFaults reports it. The keys of a name that has gone are withdrawn.
func (g *Gateway) UseNamed(list []Named) {
	old, next := slices.Clone(*g.named.Load()), []lender{}
	for _, named := range list {
		keys := &keyring{file: textfile.Reloader[Keys]{MaxAge: rereadAfter}, refused: map[[sha256.Size]byte]time.Time{}}
		if i := slices.IndexFunc(old, func(l lender) bool { return l.Role == named.Role }); i >= 0 {
			keys = old[i].ring
			old = slices.Delete(old, i, i+1)
		}
		keys.read(named.KeyFile) // so that a key which leaves before its first use is known
		next = append(next, lender{named, keys})
	}
	for _, gone := range old {
		next = append(next, lender{Named{Role: gone.Role}, gone.ring})
	}
	g.named.Store(&next)
}

// keyFiles is one reading of every key file.
type keyFiles []keyFile

type keyFile struct {
	lender
	reading
}

func (g *Gateway) readKeys() (files keyFiles) {
	for _, l := range *g.named.Load() {
		files = append(files, keyFile{l, l.ring.read(l.KeyFile)})
	}
	return files
}

// known lists the keys that are in a file or have been. None of them may reach Consul.
func (files keyFiles) known() (keys Keys) {
	for _, file := range files {
		keys = append(append(keys, file.keys...), file.former...)
	}
	return keys
}

// ready is false from a start until some key has been read. Till then any token might be a key.
func (files keyFiles) ready() bool {
	hasKnownKeys := func(file keyFile) bool { return len(file.keys)+len(file.former) > 0 }
	isSet := func(file keyFile) bool { return file.KeyFile != "" }
	return slices.ContainsFunc(files, hasKnownKeys) || !slices.ContainsFunc(files, isSet)
}

// holding lists the files that have the key with a digest now.
func (files keyFiles) holding(digest [sha256.Size]byte) (found keyFiles) {
	for _, file := range files {
		if file.keys.hasDigest(digest) {
			found = append(found, file)
		}
	}
	return found
}

// KeyFault is something wrong with the key file of one token.
type KeyFault struct{ Role, Message string }

// KeyFaults lists the key files that cannot be used, those that lack a key which callers still
// present, and those that share a key.
func (g *Gateway) KeyFaults() (faults []KeyFault) {
	files := g.readKeys()
	for i, file := range files {
		if message := files.whyRefusing(file); message != "" {
			faults = append(faults, KeyFault{file.Role, message})
		}
		sharesAKey := func(other keyFile) bool { return len(file.keys.without(other.keys)) < len(file.keys) }
		if other := slices.IndexFunc(files[:i], sharesAKey); other >= 0 {
			faults = append(faults, KeyFault{file.Role,
				fmt.Sprintf("%s and %s have the same key, which is refused; give each a key of its own", files[other].KeyFile, file.KeyFile)})
		}
	}
	return faults
}

// whyRefusing says why a token's callers are refused and what to do, or is "".
func (files keyFiles) whyRefusing(file keyFile) string {
	const (
		grantsNothing = "the gateway's key file grants nothing: %v; "
		refused       = "the gateway refused callers in the last minute, since their key "
		bySetup       = "For Nomad on a node made by setup, `regkeep setup node -apply -restart` does that"
	)
	isWithdrawn := func(digest [sha256.Size]byte) bool { return len(files.holding(digest)) == 0 }
	switch {
	case errors.Is(file.err, fs.ErrNotExist):
		return fmt.Sprintf(grantsNothing+"put the file back, or make a new key and give it to the callers too. "+bySetup,
			file.err)
	case file.err != nil:
		return fmt.Sprintf(grantsNothing+"put one key on each line, readable by this user, and give any new key to "+
			"the callers too", file.err)
	case !slices.ContainsFunc(file.ring.latelyRefused(), isWithdrawn):
		return ""
	case file.KeyFile == "":
		return refused + "is for a token that no longer has a gateway_key_file; " +
			"give them another token's key, or stop them"
	}
	return refused + "is no longer in " + file.KeyFile + "; give the callers a key that is in the file. " + bySetup
}
