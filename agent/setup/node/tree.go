package node

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	maxFileSize = 32 << 20
	maxLinks    = 40
)

// tree is the files below a directory, as seen by a process that has it for its root.
//
// Consul's user can write Consul's directory, and could turn any name there into a link to a file of
// root's. So a path is opened one part at a time, and a link is followed only in a directory that no
// one but the owners can write, or reach through one that others can.
type tree struct {
	root   string
	owners []int
}

func newTree(root string, moreOwners ...int) tree {
	return tree{root: root, owners: append([]int{0, os.Geteuid()}, moreOwners...)}
}

// access is who owns a file, and who may use it.
type access struct {
	UID, GID int
	Mode     fs.FileMode
}

// rootsOwn is the access of a file that belongs to whoever runs setup.
func rootsOwn(mode fs.FileMode) access { return access{os.Geteuid(), os.Getegid(), mode} }

func accessOf(info fs.FileInfo) access {
	stat, _ := info.Sys().(*syscall.Stat_t)
	return access{int(stat.Uid), int(stat.Gid), info.Mode().Perm()}
}

// file is a regular file.
type file struct {
	Text []byte
	access
	// shared is set if someone but the tree's owners could have written it.
	shared bool
}

func (t tree) isShared(a access) bool { return !slices.Contains(t.owners, a.UID) || a.Mode&0o022 != 0 }

// place is a name in an open directory.
type place struct {
	dir    *os.File
	name   string
	shared bool
}

func (at place) fd() int { return int(at.dir.Fd()) }

func (at place) open(flags int) (*os.File, error) {
	fd, err := unix.Openat(at.fd(), at.name, flags|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), at.name), nil
}

// target is "" unless the place holds a link.
func (at place) target() string {
	buffer := make([]byte, 4096)
	n, _ := unix.Readlinkat(at.fd(), at.name, buffer) // any other trouble shows when the name is used
	return string(buffer[:max(n, 0)])
}

// at calls use with the place of a path. With follow, that is where a link at its end leads.
func (t tree) at(name string, follow bool, use func(place) error) error {
	next := name
	for range maxLinks {
		var err error
		next, err = t.walk(next, follow, use)
		if err != nil {
			return fmt.Errorf("%s: %w", path.Join(t.root, name), err)
		}
		if next == "" {
			return nil
		}
	}
	return fmt.Errorf("%s: %w", path.Join(t.root, name), syscall.ELOOP)
}

// walk calls use, or else returns the path to go on with after a link.
func (t tree) walk(name string, follow bool, use func(place) error) (next string, err error) {
	parts := strings.Split(path.Clean("/" + name)[1:], "/")
	var at place
	at.dir, err = os.Open(t.root)
	for i := 0; err == nil; i++ {
		defer at.dir.Close()
		info, statErr := at.dir.Stat()
		if statErr != nil {
			return "", statErr
		}
		at.name, at.shared = path.Clean(parts[i]), at.shared || t.isShared(accessOf(info))
		isLast, here := i == len(parts)-1, "/"+path.Join(parts[:i]...)
		switch target := at.target(); {
		case isLast && (target == "" || !follow):
			return "", use(at)
		case target != "" && at.shared:
			return "", fmt.Errorf("%s is a link in a directory that another user can write, so it is not followed; "+
				"put the file itself there", at.name)
		case path.IsAbs(target):
			return path.Join(target, path.Join(parts[i+1:]...)), nil
		case target != "":
			return path.Join(here, target, path.Join(parts[i+1:]...)), nil
		}
		at.dir, err = at.open(unix.O_RDONLY | unix.O_DIRECTORY)
	}
	return "", err
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// opened calls use with what is at a path, unless there is nothing.
func (t tree) opened(name string, use func(at place, f *os.File, info fs.FileInfo) error) error {
	return ignoreMissing(t.at(name, true, func(at place) error {
		f, err := at.open(unix.O_RDONLY)
		if err != nil {
			return err
		}
		defer f.Close()
		info, err := f.Stat()
		if err != nil {
			return err
		}
		return use(at, f, info)
	}))
}

// read returns nil if there is no such file.
func (t tree) read(name string) (found *file, err error) {
	err = t.opened(name, func(at place, f *os.File, info fs.FileInfo) error {
		stat, _ := info.Sys().(*syscall.Stat_t)
		switch {
		case !info.Mode().IsRegular() || info.Size() > maxFileSize:
			return errors.New("it is not a regular file of at most 32 MiB; move it away")
		case at.shared && stat.Nlink > 1:
			return errors.New("it is a hard link in a directory that another user can write; put a copy in its place")
		}
		text, err := io.ReadAll(io.LimitReader(f, maxFileSize))
		found = &file{Text: text, access: accessOf(info), shared: at.shared || t.isShared(accessOf(info))}
		return err
	})
	return found, err
}

// checkOwnersOnly fails for a file that someone else could replace.
func (t tree) checkOwnersOnly(name string) error {
	return t.opened(name, func(at place, _ *os.File, info fs.FileInfo) error {
		if at.shared || t.isShared(accessOf(info)) {
			return errors.New("another user can write it, and root would run it; install regkeep first")
		}
		return nil
	})
}

// directory is what a directory holds, but for other directories.
type directory struct {
	access
	names []string // in order
}

// readDir returns nil if there is no directory at that path.
func (t tree) readDir(name string) (found *directory, err error) {
	err = t.opened(name, func(_ place, f *os.File, info fs.FileInfo) error {
		if !info.IsDir() {
			return nil
		}
		entries, err := f.ReadDir(0)
		found = &directory{access: accessOf(info)}
		for _, entry := range entries {
			if !entry.IsDir() {
				found.names = append(found.names, entry.Name())
			}
		}
		slices.Sort(found.names)
		return err
	})
	return found, err
}

// readLink returns "" if there is no link at that path.
func (t tree) readLink(name string) (target string, err error) {
	err = t.at(name, false, func(at place) error {
		target = at.target()
		return nil
	})
	return target, ignoreMissing(err)
}

// write replaces a file, atomically and durably.
func (t tree) write(name string, content file) error {
	return t.at(name, true, func(at place) error {
		// Neither Consul, Nomad nor systemd reads a file with this ending.
		temporary := place{dir: at.dir, name: "." + at.name + ".regkeep-new"}
		if err := ignoreMissing(unix.Unlinkat(at.fd(), temporary.name, 0)); err != nil {
			return err
		}
		f, err := temporary.open(unix.O_WRONLY | unix.O_CREAT | unix.O_EXCL)
		if err != nil {
			return err
		}
		_, err = f.Write(content.Text)
		if err := errors.Join(err, content.giveTo(f), f.Sync(), f.Close()); err != nil {
			_ = unix.Unlinkat(at.fd(), temporary.name, 0)
			return err
		}
		if err := unix.Renameat(at.fd(), temporary.name, at.fd(), at.name); err != nil {
			return err
		}
		return at.dir.Sync()
	})
}

func (a access) giveTo(f *os.File) error {
	if err := f.Chown(a.UID, a.GID); err != nil {
		return fmt.Errorf("%w; run this as root", err)
	}
	return f.Chmod(a.Mode)
}

// setDir makes a directory if it is missing, and sets who may use it.
func (t tree) setDir(name string, a access) error {
	return t.at(name, true, func(at place) error {
		if err := unix.Mkdirat(at.fd(), at.name, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		f, err := at.open(unix.O_RDONLY | unix.O_DIRECTORY)
		if err != nil {
			return err
		}
		defer f.Close()
		// The other user could have renamed one of root's directories to this name.
		if names, _ := f.Readdirnames(1); at.shared && len(names) > 0 {
			return errors.New("it is not empty, and in a directory that another user can write; set its owner yourself")
		}
		return a.giveTo(f)
	})
}

func (t tree) link(name, target string) error {
	return t.at(name, false, func(at place) error { return unix.Symlinkat(target, at.fd(), at.name) })
}

func (t tree) remove(name string) error {
	return ignoreMissing(t.at(name, false, func(at place) error { return unix.Unlinkat(at.fd(), at.name, 0) }))
}

// removeIfEmpty leaves a directory that still holds something.
func (t tree) removeIfEmpty(name string) error {
	err := t.at(name, false, func(at place) error { return unix.Unlinkat(at.fd(), at.name, unix.AT_REMOVEDIR) })
	if errors.Is(err, syscall.ENOTEMPTY) || errors.Is(err, syscall.ENOTDIR) {
		return nil
	}
	return ignoreMissing(err)
}
