package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

// A daemon that holds leases has to start even if its settings have gone bad since it last ran,
// or a typo and a reboot would end every token on the node. So it keeps a copy of its last
// good settings files, and a start falls back on that as a reload falls back on the old settings.

const lastGoodName = "last-good-settings.json"

// lastGood is the copy. It is empty for a daemon that has only flags.
type lastGood struct {
	keptFile
	ConfigDir []keptFile `json:"config_dir,omitempty"`
}

type keptFile struct {
	File string `json:"file"`
	Text string `json:"text"`
}

// Remember keeps these settings for Resume. If no lease depends on them, it removes the copy instead.
func (s *Settings) Remember() error {
	path := filepath.Join(s.StateDir, lastGoodName)
	if s.DryRun || !slices.ContainsFunc(s.Tokens(), Token.Leased) {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	if have, err := readLastGood(s.StateDir); err == nil && have.equal(s.files) {
		return nil
	}
	kept := lastGood{keptFile: keptFile{s.File, s.files.main.Text.Reveal()}}
	for _, file := range s.files.inDir {
		kept.ConfigDir = append(kept.ConfigDir, keptFile{file.Path, file.Text.Reveal()})
	}
	text, err := json.Marshal(kept)
	if err != nil {
		return err
	}
	textfile.RemoveLeftovers(path)
	return textfile.Replace(path, text, textfile.Access{})
}

func readLastGood(stateDir string) (files fileSet, err error) {
	// JSON writes some bytes as six, and config_dir may hold as much as the file.
	text, err := textfile.Read(filepath.Join(stateDir, lastGoodName), 16*maxFileSize)
	if err != nil {
		return files, err
	}
	var kept lastGood
	if err := json.Unmarshal(text, &kept); err != nil {
		return files, err
	}
	files.main = File{kept.File, secret.New(kept.Text)}
	for _, file := range kept.ConfigDir {
		files.inDir = append(files.inDir, File{file.File, secret.New(file.Text)})
	}
	return files, nil
}

// Resume is for a start at which Load has failed. It returns the settings that were last
// remembered for the same file, under the present flags, or nil. They may name TLS files and
// groups that are missing. With edited, the files are no longer as they were then.
// host, unless it is empty, stands in for the host name.
func (l *Loader) Resume(getenv func(string) string, host string) (s *Settings, edited bool) {
	r := reading{getenv: getenv, host: host}
	stateDir := l.findStateDir(r)
	kept, err := readLastGood(stateDir)
	if err != nil {
		return nil, false
	}
	r.kept = &kept
	s, err = l.load(r)
	if err != nil || s.File != kept.main.Path || s.StateDir != stateDir {
		return nil, false
	}
	return s, !s.filesAreAsRead()
}

// filesAreAsRead is false also if one cannot be read.
func (s *Settings) filesAreAsRead() bool {
	main, err := reading{}.mainFile(s.File)
	inDir, dirErr := reading{}.filesInDir(s.ConfigDir, s.File)
	return err == nil && dirErr == nil && s.files.equal(fileSet{main, inDir})
}

// findStateDir also finds it in a file that has other mistakes.
func (l *Loader) findStateDir(r reading) string {
	path, _ := l.fileName()
	file, _ := r.mainFile(path)
	attrs, _, _ := parseBody(path, []byte(file.Text.Reveal()))
	find := func(name string) string {
		values := l.flags[name].args
		if attr := attrs[asKey(name)]; attr != nil && len(values) == 0 {
			values, _ = decode(attr.Expr, text{})
		}
		return given{values: values}.last()
	}
	host, _ := r.hostname() // without one, the path is wrong and has no copy
	dir := cmp.Or(find("state-dir"), defaults().StateDir)
	return strings.ReplaceAll(dir, NodePlaceholder, cmp.Or(find("node-name"), host))
}

// LoadForDaemon is Load, but also refuses settings that are well formed and would end the
// leases that the last good ones keep alive. reach returns nil if a Vault answers.
func (l *Loader) LoadForDaemon(getenv func(string) string, reach func(Vault) error) (*Settings, error) {
	s, err := l.Load(getenv)
	if err != nil {
		return nil, err
	}
	old, edited := l.Resume(getenv, "")
	switch {
	case !edited:
	case !slices.ContainsFunc(s.Tokens(), Token.HasSource):
		return nil, fmt.Errorf("%s gives no token a source, so the node's leases would end under their entries; put the sources back, "+
			"or to start afresh, stop the daemon and delete %s", s.File, filepath.Join(s.StateDir, lastGoodName))
	case s.UsesVault() && old.UsesVault() && (s.Vault.Addr != old.Vault.Addr || s.Vault.TLS != old.Vault.TLS):
		if err := reach(s.Vault); err != nil && reach(old.Vault) == nil {
			return nil, fmt.Errorf("%s: Vault answers under the last good settings, but not under these: %w; "+
				"check vault_addr and its TLS files", s.File, err)
		}
	}
	return s, nil
}
