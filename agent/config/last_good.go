package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"regkeep/tokens/textfile"
)

// A daemon that holds leases has to start even if its settings have gone bad since it last ran,
// or a typo and a reboot would end every token on the node. So it keeps a copy of its last
// good settings file, and a start falls back on that as a reload falls back on the old settings.

const lastGoodName = "last-good-settings.json"

// lastGood is the copy. Both fields are empty for a daemon that has only flags.
type lastGood struct {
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
	want := lastGood{File: s.File, Text: s.text.Reveal()}
	if have, err := readLastGood(s.StateDir); err == nil && have == want {
		return nil
	}
	text, err := json.Marshal(want)
	if err != nil {
		return err
	}
	textfile.RemoveLeftovers(path)
	return textfile.Replace(path, text, textfile.Access{})
}

func readLastGood(stateDir string) (kept lastGood, err error) {
	// JSON writes some bytes as six.
	text, err := textfile.Read(filepath.Join(stateDir, lastGoodName), 8*maxFileSize)
	if err != nil {
		return kept, err
	}
	return kept, json.Unmarshal(text, &kept)
}

// Resume is for a start at which Load has failed. It returns the settings that were last
// remembered for the same file, under the present flags, or nil. They may name TLS files and
// groups that are missing. With edited, the file is no longer as it was then.
func (l *Loader) Resume(getenv func(string) string) (s *Settings, edited bool) {
	stateDir := defaults().StateDir
	if args := l.flags["state-dir"].args; len(args) > 0 {
		stateDir = args[len(args)-1]
	} else if inFile := l.stateDirInFile(); inFile != "" {
		stateDir = inFile
	}
	kept, err := readLastGood(stateDir)
	if err != nil {
		return nil, false
	}
	s, err = l.load(getenv, func(string) ([]byte, error) { return []byte(kept.Text), nil }, false)
	if err != nil || s.File != kept.File || s.StateDir != stateDir {
		return nil, false
	}
	present, _ := readSettingsFile(s.File) // one that cannot be read has been edited
	return s, string(present) != kept.Text
}

// stateDirInFile finds that one key in a file that has other mistakes. It is "" if it cannot.
func (l *Loader) stateDirInFile() string {
	path, _ := l.fileName()
	src, _ := readSettingsFile(path)
	attrs, _, err := parseBody(path, src)
	if attr := attrs["state_dir"]; err == nil && attr != nil {
		if values, _ := decode(attr.Expr, text{}); len(values) == 1 {
			return strings.TrimSpace(values[0])
		}
	}
	return ""
}

// LoadForDaemon is Load, but also refuses settings that are well formed and would end the
// leases that the last good ones keep alive. reach returns nil if a Vault answers.
func (l *Loader) LoadForDaemon(getenv func(string) string, reach func(Vault) error) (*Settings, error) {
	s, err := l.Load(getenv)
	if err != nil {
		return nil, err
	}
	old, edited := l.Resume(getenv)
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
