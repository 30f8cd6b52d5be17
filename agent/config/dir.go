package config

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"regkeep/tokens/secret"
)

// maxDirEntries counts the files of config_dir that are not settings too.
const maxDirEntries = 5000

// File is one file of settings, as it was read.
type File struct {
	Path string
	Text secret.Token // it may have a password
}

// fileSet is all the text that some settings were read from.
type fileSet struct {
	main  File // empty without -config
	inDir []File
}

func (f fileSet) equal(other fileSet) bool {
	return f.main == other.main && slices.Equal(f.inDir, other.inDir)
}

// Files returns the -config file, if there is one, and then those of config_dir in the order of their names.
func (s *Settings) Files() []File {
	if s.File == "" {
		return slices.Clone(s.files.inDir)
	}
	return append([]File{s.files.main}, s.files.inDir...)
}

// configDir returns the directory that is given, or "". One that the file gives goes with the file,
// so that a checkout of the settings can be read from anywhere.
func configDir(g given, mainFile string) string {
	if dir := g.last(); dir == "" || g.level != fromFile || filepath.IsAbs(dir) {
		return dir
	}
	return filepath.Join(filepath.Dir(mainFile), g.last())
}

// readDir reads the settings files of a directory, but for mainFile. A directory that is missing is
// an error: taken for empty, one that is not mounted yet would retire every team's token.
func (r reading) readDir(dir, mainFile string) (files []File, err error) {
	names, err := r.namesIn(dir)
	if err != nil {
		return nil, fmt.Errorf("%w; make it a directory that this user can read, or remove the setting", err)
	}
	size := 0
	for _, name := range slices.Sorted(slices.Values(names)) {
		path := filepath.Join(dir, name)
		if !isSettingsFile(name) || resolve(path) == resolve(mainFile) {
			continue
		}
		text, err := r.readText(path)
		size += len(text)
		switch {
		case err != nil:
			return nil, fmt.Errorf("%w; make it a file that this user can read, or remove it", err)
		case len(files) == maxBlocks || size > maxFileSize:
			return nil, fmt.Errorf("%s is past the limit of %d files and %d KiB in all; "+
				"let several services share a token", dir, maxBlocks, maxFileSize>>10)
		}
		files = append(files, File{path, secret.New(string(text))})
	}
	return files, nil
}

// isSettingsFile is false for what editors and package managers leave behind: their files are hidden,
// or have another ending.
func isSettingsFile(name string) bool {
	return !strings.HasPrefix(name, ".") &&
		slices.Contains([]string{".hcl", ".json"}, strings.ToLower(filepath.Ext(name)))
}

func (r reading) namesIn(dir string) ([]string, error) {
	if r.list != nil {
		return r.list(dir)
	}
	if err := notAFile(dir); err != nil { // opening a pipe would block
		return nil, fmt.Errorf("%s is not a directory", dir)
	}
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	names, err := f.Readdirnames(maxDirEntries + 1)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, err
	case len(names) > maxDirEntries:
		return nil, fmt.Errorf("%s has more than the limit of %d entries", dir, maxDirEntries)
	}
	return names, nil
}

// parseDir adds the blocks of config_dir's files to those of the main file, whose keys are in main.
func parseDir(files []File, main origins, blocks []*block) ([]*block, error) {
	const advice = "config_dir takes only token blocks, so keep this setting in the main file alone"
	var misplaced error
	seen := maps.Clone(main)
	for _, file := range files {
		flat, all, err := parseFile(file, blocks)
		if err != nil {
			return nil, err
		}
		for _, b := range all[len(blocks):] {
			b.File = file.Path
		}
		blocks = all
		for _, name := range slices.Sorted(maps.Keys(flat)) {
			if other, twice := seen[name]; twice {
				return nil, flat.errorf(name, "it is also given at %s; %s", other.where, advice)
			}
			seen[name] = flat[name]
			misplaced = cmp.Or(misplaced, flat.errorf(name, advice))
		}
	}
	return blocks, misplaced
}
