package capture

import (
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"regkeep/registry/datadir/internal/inotify"
)

// record is an inotify event with room for any name, and with the opened
// file in place of the watch. A pipe never splits a write of this size.
type record [unix.SizeofInotifyEvent + unix.NAME_MAX + 1]byte

// thread opens each file as it is created. It has an inotify queue to itself, asks
// the kernel to wake it first, and does its whole job inside what Go's runtime takes
// for one long system call.
type thread struct {
	cpus unix.CPUSet
	// realTime is the lowest real-time priority, which needs root or RLIMIT_RTPRIO. It
	// is held only outside the runtime, whose spin loops would starve the very thread
	// that they wait for. normal is a short time slice, which anyone may ask for and
	// which from Linux 6.12 on gets a thread woken first most of the time.
	realTime, normal unix.SchedAttr

	folders []*byte // paths, as C strings
	queue   *inotify.Queue
	waitFor [2]unix.PollFd // the queue's events, and its signal to stop
	out     int            // the pipe for records
	// buf has a record's length to spare, so that one can start at any event.
	buf [readSize + len(record{})]byte
}

const readSize = 4 << 10

func newThread(folders []string, cpus unix.CPUSet, out int) (*thread, error) {
	t := &thread{
		cpus: cpus, out: out,
		realTime: unix.SchedAttr{Size: unix.SizeofSchedAttr, Policy: unix.SCHED_FIFO, Priority: 1},
		normal:   unix.SchedAttr{Size: unix.SizeofSchedAttr, Runtime: uint64(100 * time.Microsecond)},
	}
	for _, folder := range folders {
		path, err := unix.BytePtrFromString(folder)
		if err != nil {
			return nil, err
		}
		t.folders = append(t.folders, path)
	}
	queue, err := inotify.NewQueue()
	if err != nil {
		return nil, err
	}
	t.queue, t.waitFor = queue, queue.PollFds()
	return t, nil
}

// run sends whether it may have real-time priority, and then opens files until its
// queue is interrupted.
func (t *thread) run(askRealTime bool, granted chan<- bool) {
	runtime.LockOSThread() // left locked, so that the thread's settings end with it
	if unix.Gettid() == unix.Getpid() {
		// This thread never ends, and ps shows its priority as the process's.
		defer runtime.UnlockOSThread()
		var elsewhere sync.WaitGroup
		elsewhere.Go(func() { t.run(askRealTime, granted) })
		elsewhere.Wait()
		return
	}
	_ = unix.SchedSetaffinity(0, &t.cpus)
	if attr, err := unix.SchedGetAttr(0, 0); err == nil {
		t.normal.Policy, t.normal.Nice, t.normal.Priority = attr.Policy, attr.Nice, attr.Priority
	}
	schedule(&t.normal)
	if !askRealTime {
		t.realTime = t.normal
	}
	granted <- askRealTime && t.tryRealTime()
	t.openAll(!countersNeedRuntime())
}

// schedule sets the calling thread's priority, and reports whether it may.
//
//go:nosplit
//go:norace
//go:nocheckptr
func schedule(attr *unix.SchedAttr) bool {
	_, _, errno := syscall.RawSyscall6(unix.SYS_SCHED_SETATTR, 0, uintptr(unsafe.Pointer(attr)), 0, 0, 0, 0)
	return errno == 0
}

// tryRealTime tries the real-time priority. Go never preempts a nosplit function.
//
//go:nosplit
//go:norace
func (t *thread) tryRealTime() bool { return schedule(&t.realTime) && schedule(&t.normal) }

// The runtime keeps these two for outside use: go.dev/issue/67401.

//go:linkname entersyscall runtime.entersyscall
func entersyscall()

//go:linkname exitsyscall runtime.exitsyscall
func exitsyscall()

// openAll and what it calls run where the runtime does not expect Go code. They
// must not allocate, store a pointer, or call anything that can grow the stack.
//
//go:norace
//go:nocheckptr
func (t *thread) openAll(leaveRuntime bool) {
	wait := syscall.Syscall6
	if leaveRuntime {
		wait = syscall.RawSyscall6
		entersyscall()
		schedule(&t.realTime)
	}
	for t.waitFor[1].Revents == 0 {
		_, _, errno := wait(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&t.waitFor)), uintptr(len(t.waitFor)), 0, 0, 0, 0)
		if errno != 0 && errno != unix.EINTR {
			break
		}
		size, _, errno := syscall.RawSyscall6(unix.SYS_READ, uintptr(t.waitFor[0].Fd), uintptr(unsafe.Pointer(&t.buf)), readSize, 0, 0, 0)
		for at := uintptr(0); errno == 0 && at < size; {
			event := (*unix.InotifyEvent)(unsafe.Pointer(&t.buf[at]))
			if event.Mask == unix.IN_CREATE {
				t.openAndSend(event, &t.buf[at+unix.SizeofInotifyEvent])
			}
			at += unix.SizeofInotifyEvent + uintptr(event.Len)
		}
	}
	if leaveRuntime {
		schedule(&t.normal)
		exitsyscall()
	}
}

// openAndSend opens a file and sends its record. A temporary name is unique, so it
// tries each folder rather than keep track of which watch is which.
//
//go:nosplit
//go:norace
//go:nocheckptr
func (t *thread) openAndSend(event *unix.InotifyEvent, name *byte) {
	const flags = unix.O_RDONLY | unix.O_CLOEXEC | unix.O_NONBLOCK | unix.O_NOFOLLOW
	here := unix.AT_FDCWD
	for _, path := range t.folders {
		folder, _, errno := syscall.RawSyscall6(unix.SYS_OPENAT, uintptr(here), uintptr(unsafe.Pointer(path)), unix.O_PATH|unix.O_CLOEXEC, 0, 0, 0)
		if errno != 0 {
			continue
		}
		file, _, errno := syscall.RawSyscall6(unix.SYS_OPENAT, folder, uintptr(unsafe.Pointer(name)), flags, 0, 0, 0)
		_, _, _ = syscall.RawSyscall6(unix.SYS_CLOSE, folder, 0, 0, 0, 0, 0)
		if errno != 0 {
			continue
		}
		event.Wd = int32(file)
		_, _, errno = syscall.RawSyscall6(unix.SYS_WRITE, uintptr(t.out), uintptr(unsafe.Pointer(event)), unsafe.Sizeof(record{}), 0, 0, 0)
		if errno != 0 {
			_, _, _ = syscall.RawSyscall6(unix.SYS_CLOSE, file, 0, 0, 0, 0, 0)
		}
		return
	}
}

// countersNeedRuntime reports whether this build has both -cover and -race. The
// counters that it adds to each function then crash outside the runtime.
func countersNeedRuntime() bool {
	info, ok := debug.ReadBuildInfo()
	has := func(flag string) bool {
		return slices.Contains(info.Settings, debug.BuildSetting{Key: flag, Value: "true"})
	}
	return ok && has("-cover") && has("-race")
}
