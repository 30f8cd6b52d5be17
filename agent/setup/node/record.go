package node

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	recordDir  = "/var/lib/regkeep-setup"
	recordFile = recordDir + "/record.json"
)

// Besides the name of a unit that has to restart, these can be due.
const (
	dueReload = "daemon-reload"
	dueTokens = "tokens" // regkeep has not been seen to have living tokens since the change
)

// record is what setup remembers of a machine. It holds what the files that it replaced held, secrets too.
type record struct {
	Files map[string]made `json:"files"`
	// Dirs has the directories that setup made, in that order, and GivenDirs those that it gave to another owner.
	Dirs      []string          `json:"dirs"`
	GivenDirs map[string]access `json:"given_dirs"`

	// Due has what the changes so far call for of systemd and regkeep.
	Due []string `json:"due"`
	// Outdated has the invocation of Consul's or Nomad's unit that ran when its files changed. So a
	// restart counts, whoever has made it.
	Outdated map[string]string `json:"outdated"`
	// Settings is a digest of the settings with which regkeep was last started.
	Settings string `json:"settings"`

	// TokensFile and Slots are what regkeep keeps for Consul.
	TokensFile string   `json:"tokens_file"`
	Slots      []string `json:"slots"`
	// HadStatic has the slots, and Nomad's unit, that were seen to have a static token.
	HadStatic []string `json:"had_static"`
	// Served is set once regkeep has had living tokens. Stopped is set once the way back has stopped it.
	Served  bool `json:"served"`
	Stopped bool `json:"stopped"`

	// asRead is the file as this run found it, or nil.
	asRead *file
}

// made is a file that setup has written.
type made struct {
	Kind string `json:"kind"`
	// Digests has that of what was written last, and of what setup had written before, if the write may have failed.
	Digests []string `json:"digests"`
	// Earlier is what the file held before setup, if it was there.
	Earlier *file `json:"earlier"`
	// Affects has what is due when the file changes.
	Affects []string `json:"affects"`
}

func digest(text []byte) string { return fmt.Sprintf("%x", sha256.Sum256(text)) }

// wrote reports whether a file is as setup has written it.
func (m made) wrote(f *file) bool { return f != nil && slices.Contains(m.Digests, digest(f.Text)) }

func (p *planner) readRecord(context.Context) error {
	found, err := p.tree.read(recordFile)
	p.record = &record{
		Files: map[string]made{}, GivenDirs: map[string]access{}, Outdated: map[string]string{}, asRead: found,
	}
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w; run this as root", err)
	case err != nil || found == nil:
		return err
	case found.shared:
		return fmt.Errorf("another user can write %s, so it is not believed; let only root write it and "+
			"the directories above it", recordFile)
	case json.Unmarshal(found.Text, p.record) != nil || p.record.Files == nil:
		return fmt.Errorf("%s is damaged; move it away, and run this again with -force", recordFile)
	}
	for _, what := range p.record.Due {
		p.due[what] = true
	}
	return nil
}

// lock keeps a second run out.
func (p *planner) lock() (unlock func(), err error) {
	for _, dir := range []string{"/var", path.Dir(recordDir)} {
		if found, _ := p.tree.readDir(dir); found == nil {
			_ = p.tree.setDir(dir, rootsOwn(0o755)) // if that fails, so does the next
		}
	}
	if err := p.tree.setDir(recordDir, rootsOwn(0o700)); err != nil {
		return nil, err
	}
	var dir *os.File
	err = p.tree.at(recordDir, true, func(at place) (err error) {
		dir, err = at.open(unix.O_RDONLY | unix.O_DIRECTORY)
		return err
	})
	if err != nil {
		return nil, err
	}
	lockErr := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if now, err := p.tree.read(recordFile); lockErr != nil || err != nil || !sameText(now, p.record.asRead) {
		_ = dir.Close()
		return nil, errors.New("another regkeep setup node is at work here; run this again when it has ended")
	}
	return func() {
		_ = p.tree.removeIfEmpty(recordDir) // as it is after the way back
		_ = dir.Close()
	}, nil
}

// remember returns an operation that changes the record, and notes what is due because of the change to come.
func (p *planner) remember(change func(*record), affects ...string) operation {
	for _, what := range affects {
		p.due[what] = true
	}
	return func(ctx context.Context) error {
		change(p.record)
		for _, what := range affects {
			if err := p.noteDue(ctx, what); err != nil {
				return err
			}
		}
		text, err := json.MarshalIndent(p.record, "", "  ")
		if err != nil {
			return err
		}
		return p.tree.write(recordFile, file{Text: text, access: rootsOwn(0o600)})
	}
}

func (p *planner) noteDue(ctx context.Context, what string) error {
	switch {
	case p.isImage():
	case what == consulUnit || what == nomadUnit:
		state, err := p.Machine.Unit(ctx, what)
		p.record.Outdated[what] = state.Invocation
		return err
	default:
		p.record.Due = with(p.record.Due, what)
	}
	return nil
}

// expect notes what is due, and settle that something has been done.
func (p *planner) expect(what ...string) operation { return p.remember(func(*record) {}, what...) }

func (p *planner) settle(what string) operation {
	delete(p.due, what)
	return p.remember(func(r *record) { r.Due = without(r.Due, what) })
}

func with(list []string, item string) []string {
	if slices.Contains(list, item) {
		return list
	}
	return append(list, item)
}

func without(list []string, item string) []string {
	return slices.DeleteFunc(list, func(other string) bool { return other == item })
}
