package textfile

import (
	"io/fs"
	"os"
	"syscall"
)

// Stamp is how a path looked at one moment.
type Stamp struct {
	path string
	info fs.FileInfo // nil if the path could not be examined
}

// Stat returns the stamp of what path leads to now, which may be nothing.
func Stat(path string) Stamp {
	info, err := os.Stat(path)
	if err != nil {
		return Stamp{path: path}
	}
	return Stamp{path, info}
}

func (s Stamp) equal(other Stamp) bool {
	a, b := s.info, other.info
	if a == nil || b == nil {
		return a == b
	}
	return os.SameFile(a, b) && a.Size() == b.Size() && a.Mode() == b.Mode() && a.ModTime().Equal(b.ModTime()) && sameOwner(a, b)
}

func sameOwner(a, b fs.FileInfo) bool {
	x, _ := a.Sys().(*syscall.Stat_t)
	y, _ := b.Sys().(*syscall.Stat_t)
	return x.Uid == y.Uid && x.Gid == y.Gid
}

// Outdated reports whether the path looks different now.
func (s Stamp) Outdated() bool { return !s.equal(Stat(s.path)) }

// Missing reports whether the path could not be examined.
func (s Stamp) Missing() bool { return s.info == nil }
