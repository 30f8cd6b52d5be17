package inotify

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"
)

// Queue is one inotify descriptor.
type Queue struct {
	fd   int
	stop int // an eventfd that Interrupt makes readable
	buf  [16 << 10]byte
}

// NewQueue returns a queue that watches nothing yet. It must be closed.
func NewQueue() (*Queue, error) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("inotify: %w; raise fs.inotify.max_user_instances", err)
	}
	stop, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("eventfd: %w", err)
	}
	return &Queue{fd: fd, stop: stop}, nil
}

const comingAndGoing = unix.IN_CREATE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO | unix.IN_DELETE

// Watch reports what is created, renamed or deleted in a folder. It returns the
// same number for as long as the path is the same folder.
func (q *Queue) Watch(folder string) (int, error) { return q.addWatch(folder, comingAndGoing) }

// WatchWithWrites is Watch, and also reports each change of a file's content.
func (q *Queue) WatchWithWrites(folder string) (int, error) {
	return q.addWatch(folder, comingAndGoing|unix.IN_MODIFY)
}

// WatchCreations reports only what is created in a folder.
func (q *Queue) WatchCreations(folder string) error {
	_, err := q.addWatch(folder, unix.IN_CREATE)
	return err
}

func (q *Queue) addWatch(folder string, mask uint32) (int, error) {
	id, err := unix.InotifyAddWatch(q.fd, folder, mask|unix.IN_ONLYDIR|unix.IN_MASK_ADD)
	if err != nil {
		return 0, &fs.PathError{Op: "watch", Path: folder, Err: err}
	}
	return id, nil
}

// PollFds is for a caller that cannot use Wait and Read. The first descriptor has
// the events, and the second becomes readable on Interrupt.
func (q *Queue) PollFds() [2]unix.PollFd {
	return [2]unix.PollFd{{Fd: int32(q.fd), Events: unix.POLLIN}, {Fd: int32(q.stop), Events: unix.POLLIN}}
}

// Wait blocks until there is something to read, and is false after Interrupt.
// It blocks in the kernel, not in Go's poller, which a busy process checks late.
func (q *Queue) Wait() bool {
	fds := q.PollFds()
	_, err := unix.Poll(fds[:], -1)
	return (err == nil || errors.Is(err, unix.EINTR)) && fds[1].Revents == 0
}

// Read returns what is queued, or nil if nothing is.
func (q *Queue) Read() []Event {
	size, err := unix.Read(q.fd, q.buf[:])
	if err != nil {
		return nil
	}
	var events []Event
	for rest := q.buf[:size]; len(rest) >= unix.SizeofInotifyEvent; {
		field := func(i int) uint32 { return binary.NativeEndian.Uint32(rest[4*i:]) }
		end := unix.SizeofInotifyEvent + int(field(3))
		name := bytes.TrimRight(rest[unix.SizeofInotifyEvent:end], "\x00")
		events = append(events, Event{Watch: int(int32(field(0))), Kind: kindOf(field(1)), Cookie: field(2), Name: string(name)})
		rest = rest[end:]
	}
	return events
}

func kindOf(mask uint32) Kind {
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		return Overflowed
	case mask&(unix.IN_ISDIR|unix.IN_IGNORED) != 0:
		return FolderChanged
	case mask&unix.IN_CREATE != 0:
		return Created
	case mask&unix.IN_MOVED_TO != 0:
		return MovedIn
	case mask&unix.IN_MODIFY != 0:
		return Written
	}
	return Removed
}

// Interrupt ends the present Wait and every later one.
func (q *Queue) Interrupt() { _, _ = unix.Write(q.stop, binary.NativeEndian.AppendUint64(nil, 1)) }

// Close releases the descriptors. Nothing may be waiting on them.
func (q *Queue) Close() {
	_ = unix.Close(q.fd)
	_ = unix.Close(q.stop)
}
