package textfile

import "golang.org/x/sys/unix"

// Stamp is how a path looked at one moment. Stamps compare with ==.
type Stamp struct {
	path string
	info unix.Stat_t // zero if the path could not be examined
}

// Stat returns the stamp of what path leads to now, which may be nothing.
func Stat(path string) Stamp {
	s := Stamp{path: path}
	if unix.Stat(path, &s.info) != nil {
		return Stamp{path: path}
	}
	s.info.Atim, s.info.Blocks = unix.Timespec{}, 0 // these change while the content stays
	return s
}

// Outdated reports whether the path looks different now.
func (s Stamp) Outdated() bool { return s != Stat(s.path) }

// Missing reports whether the path could not be examined.
func (s Stamp) Missing() bool { return s.info == unix.Stat_t{} }
