//go:build soak

package chaos

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

func fillDisk(_ *world, n *node) (begin, end func()) {
	return func() { n.daemon.FillDisk() }, func() { n.daemon.FreeDisk() }
}

// lockDisk has every write in the state directory fail, to files that are open too. A file system cannot be
// mounted read-only while a file on it is open for writing, so this sets the immutable flag.
func lockDisk(w *world, n *node) (begin, end func()) {
	w.t.Cleanup(func() { _ = setImmutable(n.daemon.StateDir, false) })
	begin = func() {
		if err := setImmutable(n.daemon.StateDir, true); err != nil {
			w.t.Fatalf("%v; run this as root, with TMPDIR on a file system on which chattr +i works", err)
		}
	}
	return begin, func() { w.must(setImmutable(n.daemon.StateDir, false)) }
}

func setImmutable(dir string, on bool) error {
	const immutable = 0x10 // FS_IMMUTABLE_FL
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Type() == fs.ModeSocket {
			return err
		}
		fd, err := unix.Open(path, unix.O_RDONLY, 0)
		if err != nil {
			return fmt.Errorf("open %s: %w", path, err)
		}
		flags, err := unix.IoctlGetUint32(fd, unix.FS_IOC_GETFLAGS)
		flags &^= immutable
		if on {
			flags |= immutable
		}
		return errors.Join(err, unix.IoctlSetPointerInt(fd, unix.FS_IOC_SETFLAGS, int(flags)), unix.Close(fd))
	})
}

// damageState cuts a file short or overwrites it, under the running daemon.
func damageState(w *world, n *node) (begin, end func()) {
	path := filepath.Join(n.daemon.StateDir, []string{"intent.db", "leases.json"}[w.random.IntN(2)])
	content := []string{"", "{\"junk"}[w.random.IntN(2)]
	return func() {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			w.logf("no damage: %v", err) // Another fault may have made the disk read-only.
			return
		}
		n.damaged = true
	}, nil
}

// restartAfterDamage shows that the files were written anew: a daemon that starts from them has forgotten nothing,
// or later rounds would find entries left on its tokens. It also ends the hour for which status reports the damage.
func (w *world) restartAfterDamage(n *node) {
	if !n.damaged {
		return
	}
	n.damaged = false
	n.daemon.Stop()
	n.daemon.Start()
	n.daemon.WaitReady()
	w.tally["starts from a state that was written anew"]++
}
