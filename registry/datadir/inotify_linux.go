package datadir

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"
)

// notifier is one inotify descriptor. fsnotify does not serve here: the race
// guard must be able to drain the kernel's queue and know that it is empty.
type notifier struct {
	fd, stop int
	buf      [16 << 10]byte
}

func newInotify() (int, error) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return 0, fmt.Errorf("inotify: %w; raise fs.inotify.max_user_instances", err)
	}
	return fd, nil
}

func addWatch(fd int, folder string, mask uint32) (int, error) {
	id, err := unix.InotifyAddWatch(fd, folder, mask|unix.IN_ONLYDIR|unix.IN_MASK_ADD)
	if err != nil {
		return 0, &fs.PathError{Op: "watch", Path: folder, Err: err}
	}
	return id, nil
}

func newNotifier() (*notifier, error) {
	fd, err := newInotify()
	if err != nil {
		return nil, err
	}
	stop, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("eventfd: %w", err)
	}
	return &notifier{fd: fd, stop: stop}, nil
}

// watch returns the same number for as long as the path is the same folder.
func (n *notifier) watch(path string) (int, error) {
	return addWatch(n.fd, path, unix.IN_CREATE|unix.IN_MOVED_FROM|unix.IN_MOVED_TO|unix.IN_DELETE)
}

// wait blocks until there is something to read, and is false after interrupt.
// It blocks in the kernel, not in Go's poller, which a busy process visits late.
func (n *notifier) wait() bool {
	fds := []unix.PollFd{{Fd: int32(n.fd), Events: unix.POLLIN}, {Fd: int32(n.stop), Events: unix.POLLIN}}
	_, err := unix.Poll(fds, -1)
	return (err == nil || errors.Is(err, unix.EINTR)) && fds[1].Revents == 0
}

// read returns what is queued, or nil if nothing is.
func (n *notifier) read() []notice {
	size, err := unix.Read(n.fd, n.buf[:])
	if err != nil {
		return nil
	}
	var notices []notice
	for rest := n.buf[:size]; len(rest) >= unix.SizeofInotifyEvent; {
		field := func(i int) uint32 { return binary.NativeEndian.Uint32(rest[4*i:]) }
		mask, end := field(1), unix.SizeofInotifyEvent+int(field(3))
		event := notice{watch: int(int32(field(0))), cookie: field(2), name: string(bytes.TrimRight(rest[unix.SizeofInotifyEvent:end], "\x00"))}
		switch {
		case mask&unix.IN_Q_OVERFLOW != 0:
			event.what = overflowed
		case mask&(unix.IN_ISDIR|unix.IN_IGNORED) != 0:
			event.what = folderChanged
		case mask&unix.IN_CREATE != 0:
			event.what = created
		case mask&unix.IN_MOVED_TO != 0:
			event.what = movedIn
		default:
			event.what = removed
		}
		notices, rest = append(notices, event), rest[end:]
	}
	return notices
}

func (n *notifier) interrupt() { _, _ = unix.Write(n.stop, binary.NativeEndian.AppendUint64(nil, 1)) }

func (n *notifier) close() {
	_ = unix.Close(n.fd)
	_ = unix.Close(n.stop)
}
