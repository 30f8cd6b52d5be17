package datadir

import (
	"crypto/md5" //nolint:gosec // It only finds a file.
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"regkeep/registry"
)

// This file deals with what other programs than the agent do to its files.

// fileNames lists what the agent may call an entry's file: a hash of the ID, which depends on its version.
func fileNames(key registry.Key) []string {
	return []string{fmt.Sprintf("%x", md5.Sum([]byte(key.ID))), fmt.Sprintf("%x", sha256.Sum256([]byte(key.ID)))} //nolint:gosec // It only finds a file.
}

// chooseFile is for two files that hold one ID. The agent's own is the one with its name for that ID,
// or else the later one. The other is an error, since the agent reads both at its next start.
func (d Dir) chooseFile(own, other *registry.Entry) (*registry.Entry, *registry.Entry, error) {
	names := fileNames(own.Key)
	ownIsNamed, otherIsNamed := slices.Contains(names, own.File), slices.Contains(names, other.File)
	if otherIsNamed && !ownIsNamed || otherIsNamed == ownIsNamed && other.Written.After(own.Written) {
		own, other = other, own
	}
	return own, other, fmt.Errorf("%s: it is a second file of %s", d.PathOf(other), own.Key)
}

func (m *Mirror) isAt(file fileID, opened *os.File) bool {
	then, _ := opened.Stat()
	now, _ := os.Stat(m.file(file.kind, file.name))
	return os.SameFile(then, now) // false after an error
}

// readReplaced takes in what other programs wrote, as when a backup is restored. The logs
// are not told, since they are of the agent's writes.
func (m *Mirror) readReplaced() {
	for file := range m.replaced {
		// A file that is gone is left to its event, which must find the entry.
		if e, err := m.readEntry(file.kind, file.name, nil); !errors.Is(err, fs.ErrNotExist) {
			wasOutside := m.outsideUnits(file)
			m.keep(file, e, err)
			m.otherDue = m.otherDue || wasOutside != m.outsideUnits(file)
		}
	}
	clear(m.replaced)
}
