package servers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"regkeep/agent/config"
	"regkeep/agent/setup/model"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

// The names in a node's folder.
const (
	settingsName = "regkeep.hcl"
	teamsName    = "config.d"
	nodeName     = "node-name"
	roleIDName   = "role-id"
	secretIDName = "secret-id"
	tokenSuffix  = ".token"
)

// maxFile is above the limit on a settings file.
const maxFile = 16 << 20

// lockOut makes the directory of -out, and keeps another run from making a second secret ID for the same folder.
// release takes the directory away again if it is new and has stayed empty.
func lockOut(path string) (release func(), err error) {
	_, missing := os.Stat(path)
	if err := cmp.Or(os.MkdirAll(path, 0o700), syscall.Access(path, 0o7)); err != nil {
		return nil, config.BadSetup("-out %s: %w; name a directory that this user can write", path, err)
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if errors.Is(syscall.Flock(int(dir.Fd()), syscall.LOCK_EX|syscall.LOCK_NB), syscall.EWOULDBLOCK) {
		_ = dir.Close()
		return nil, fmt.Errorf("another regkeep setup is writing to %s; let it end, and run this again", path)
	}
	return func() {
		if missing != nil {
			_ = os.Remove(path) // it fails unless the directory is empty
		}
		_ = dir.Close()
	}, nil
}

// folder is what one node is handed: its settings and its credentials.
type folder struct {
	node model.Node
	path string
	// had lists what was in it, and is nil if it did not exist.
	had    []string
	isOpen bool // others may enter it, or read its secret ID
	// files is all that it should have but the secret ID. stale is what must be written, and spare removed.
	files []file
	stale []file
	spare []string
	secretID
}

// file has its content read when that is needed. The content is the zero Token while its object does not exist.
type file struct {
	name    string
	content func(context.Context) (secret.Token, error)
}

func fixedFile(name string, content secret.Token) file {
	return file{name: name, content: func(context.Context) (secret.Token, error) { return content, nil }}
}

// list refuses a folder that someone else could have put in the way of the secrets.
func (f *folder) list() error {
	info, err := os.Lstat(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return config.BadSetup("-out: %w; name a directory that this user can write", err)
	}
	owner, _ := info.Sys().(*syscall.Stat_t)
	if !info.IsDir() || int(owner.Uid) != os.Geteuid() {
		return config.BadSetup("-out: %s is not a directory of this user's; remove it, or name another -out", f.path)
	}
	f.had, f.isOpen = []string{}, info.Mode().Perm() != 0o700
	entries, err := os.ReadDir(f.path)
	for _, entry := range entries {
		f.had = append(f.had, entry.Name())
		if entry.Name() != teamsName || !entry.IsDir() {
			continue
		}
		teams, _ := os.ReadDir(filepath.Join(f.path, teamsName)) // a write there says what is wrong
		for _, team := range teams {
			f.had = append(f.had, filepath.Join(teamsName, team.Name()))
		}
	}
	return err
}

// isOwnFile reports whether setup writes files of such a name.
func isOwnFile(name string) bool {
	return slices.Contains([]string{settingsName, nodeName, roleIDName, secretIDName}, name) ||
		strings.HasSuffix(name, tokenSuffix) || strings.HasPrefix(name, teamsName+"/") ||
		strings.HasPrefix(name, pendingPrefix)
}

func (f *folder) has(ctx context.Context, wanted file) (bool, error) {
	if !slices.Contains(f.had, wanted.name) {
		return false, nil
	}
	content, err := wanted.content(ctx)
	path := filepath.Join(f.path, wanted.name)
	text, readErr := textfile.Read(path, maxFile)
	return readErr == nil && isPrivate(path) && string(text) == content.Reveal(), err
}

func isPrivate(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode() == 0o600
}

func (f *folder) makePrivate() error {
	switch {
	case f.had == nil:
		return os.Mkdir(f.path, 0o700) // it fails if someone has put something there meanwhile
	case !f.isOpen:
		return nil
	case slices.Contains(f.had, secretIDName) && !f.makes:
		return cmp.Or(os.Chmod(f.path, 0o700), os.Chmod(filepath.Join(f.path, secretIDName), 0o600))
	}
	return os.Chmod(f.path, 0o700)
}

// write is neither atomic nor synced. The next run compares each file, and writes one again that was cut short.
func (f *folder) write(to file, content secret.Token) (err error) {
	path := filepath.Join(f.path, to.name)
	if filepath.Dir(to.name) == teamsName {
		err = os.MkdirAll(filepath.Dir(path), 0o700)
	}
	if slices.Contains(f.had, to.name) && !isPrivate(path) {
		err = os.Remove(path) // it may be a link
	}
	if err != nil {
		return cannotWrite(path, err)
	}
	return cannotWrite(path, os.WriteFile(path, []byte(content.Reveal()), 0o600))
}

func (f *folder) removeAll(names []string) error {
	for _, name := range names {
		path := filepath.Join(f.path, name)
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return cannotWrite(path, err)
		}
	}
	return nil
}

func cannotWrite(path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot write %s: %w; mend that, and run this again", path, err)
}
