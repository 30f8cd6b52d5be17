package slots

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"regkeep/registry/consul"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

const maxFileSize = 64 << 10

// File is the part of Consul's configuration that holds the slots.
type File struct {
	Path string
	// DataDir is the agent's, if it is known.
	DataDir string
}

type fileContent struct {
	ACL struct {
		Tokens map[string]string `json:"tokens"`
	} `json:"acl"`
}

// errCutOff marks a file that a crash or a full disk has left incomplete. Consul would not start on it.
var errCutOff = errors.New("it is cut off")

// Read returns the token in each slot. A file that is missing has none. One with other
// settings is an error, so that they are never overwritten.
func (f File) Read() (map[string]secret.Token, error) {
	text, err := textfile.Read(f.Path, maxFileSize)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w; let regkeep's user read and replace it", err)
	}
	var content fileContent
	if err == nil {
		decoder := json.NewDecoder(bytes.NewReader(bytes.TrimRight(text, "\x00")))
		decoder.DisallowUnknownFields()
		switch err := decoder.Decode(&content); {
		case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
			return nil, fmt.Errorf("%s: %w; regkeep agent writes it anew", f.Path, errCutOff)
		case err != nil || decoder.More():
			return nil, fmt.Errorf("%s holds something other than acl.tokens, and is left as it is; give agent_tokens_file a file of its own", f.Path)
		}
	}
	slots := map[string]secret.Token{}
	for slot, token := range content.ACL.Tokens {
		slots[strings.ToLower(slot)] = secret.New(token)
	}
	return slots, nil
}

// access has root give the file to the agent's user, who could not start without reading it. That is
// the owner of the data directory or, while that is not known, of the file or of its directory.
func (f File) access() textfile.Access {
	if os.Geteuid() != 0 {
		return textfile.Access{}
	}
	for _, path := range []string{f.DataDir, f.Path, filepath.Dir(f.Path)} {
		if info, err := os.Stat(path); err == nil {
			stat, _ := info.Sys().(*syscall.Stat_t)
			return textfile.Access{User: new(int(stat.Uid))}
		}
	}
	return textfile.Access{}
}

func (f File) write(slots map[string]secret.Token) error {
	var content fileContent
	content.ACL.Tokens = map[string]string{}
	for slot, token := range slots {
		content.ACL.Tokens[slot] = token.Reveal()
	}
	text, err := json.MarshalIndent(content, "", "  ")
	if err != nil {
		return err
	}
	access := f.access()
	textfile.RemoveLeftovers(f.Path)
	if err := textfile.Replace(f.Path, append(text, '\n'), access); err != nil {
		return fmt.Errorf("write %s: %w; make its directory writable for this user, under systemd with regkeep init systemd-tokens", f.Path, err)
	}
	return nil
}

// belongsInFile reports whether a slot may be written. An agent does not start on a slot that
// it does not know, so until it has given its version, only one that is there already, or that it has
// taken before, is kept.
func (s *Slots) belongsInFile(slot string, have map[string]secret.Token) bool {
	if self := s.agent(); self.Version != "" {
		return self.CheckSlot(slot) == nil
	}
	_, taken := s.Log.Slots.Get(slot)
	return consul.EveryAgentHas(slot) || !have[slot].IsZero() || taken
}

// writeFile brings the file up to date, if it is not. It keeps the slots that are not regkeep's.
// It first drops the dead tokens from s.wanted, and needs s.writing.
func (s *Slots) writeFile() (err error) {
	defer func() { s.fileBehind = err != nil }()
	maps.DeleteFunc(s.wanted, func(slot string, token secret.Token) bool { return s.IsDead(s.Names[slot], token) })
	if s.File.Path == "" {
		return nil
	}
	file := File{Path: s.File.Path, DataDir: cmp.Or(s.File.DataDir, s.agent().DataDir)}
	have, err := file.Read()
	cutOff := errors.Is(err, errCutOff)
	if !cutOff && (err != nil || len(s.wanted) == 0) {
		return err
	}
	want, held := map[string]secret.Token{}, s.Log.Holders()
	maps.Copy(want, have)
	maps.DeleteFunc(want, func(slot string, token secret.Token) bool {
		_, ours := held[token.Fingerprint()]
		return ours && s.Names[slot] == ""
	})
	maps.Copy(want, s.wanted)
	maps.DeleteFunc(want, func(slot string, _ secret.Token) bool { return s.Names[slot] != "" && !s.belongsInFile(slot, have) })
	if !cutOff && maps.Equal(have, want) && file.access().Correct(file.Path) == nil {
		return nil
	}
	return file.write(want)
}

// InFile returns what the file holds for each name that belongs in it. The token is zero
// for a name whose slots are missing or differ.
func (s *Slots) InFile() (map[string]secret.Token, error) {
	have, err := s.File.Read()
	if err != nil {
		return nil, err
	}
	byName := map[string]secret.Token{}
	for slot, name := range s.Names {
		switch other, seen := byName[name]; {
		case !s.belongsInFile(slot, have), s.awaitsAgent(slot):
		case seen && other != have[slot]:
			byName[name] = secret.Token{}
		default:
			byName[name] = have[slot]
		}
	}
	return byName, nil
}

// HoldsUnknown reports whether the file has a token for one of the name's slots that is none of these.
func (s sink) HoldsUnknown(known []secret.Token) bool {
	if s.File.Path == "" {
		return false
	}
	have, _ := s.File.Read() // Put reports a file that cannot be read
	return slices.ContainsFunc(s.slotsOf(s.name), func(slot string) bool {
		return !have[slot].IsZero() && !slices.Contains(known, have[slot])
	})
}
