package config

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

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
	} else if present, _, _, err := l.merge(getenv, readSettingsFile); err == nil {
		stateDir = present.StateDir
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
