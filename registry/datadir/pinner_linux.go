package datadir

import (
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// pinRecord is an inotify event with room for any name, and with the opened
// file in place of the watch. A pipe never splits a write of this size.
type pinRecord [unix.SizeofInotifyEvent + unix.NAME_MAX + 1]byte

// pinner is a thread that opens each file as the agent creates it.
//
// A second write can replace the file a fraction of a millisecond later. A
// goroutine is often not that quick: it waits for a processor, for a lock, or for
// the garbage collector. So the pinner has an inotify queue to itself, asks the
// kernel to wake it first, and does its whole job inside what Go's runtime takes
// for one long system call.
type pinner struct {
	cpus unix.CPUSet
	// urgent is the lowest real-time priority, which needs root or RLIMIT_RTPRIO. It
	// is held only outside the runtime, whose spin loops would starve the very thread
	// that they wait for. calm is a short time slice, which anyone may ask for and
	// which from Linux 6.12 on gets a thread woken first most of the time.
	urgent, calm unix.SchedAttr

	folders []*byte // paths, as C strings
	events  int
	out     int
	waitFor [2]unix.PollFd // events, and the signal to stop
	// buf has a record's length to spare, so that one can start at any event.
	buf [pinnerRead + len(pinRecord{})]byte
}

const pinnerRead = 4 << 10

func newPinner(d Dir, cpus unix.CPUSet, stop, out int) (p *pinner, err error) {
	p = &pinner{
		cpus: cpus, out: out,
		urgent: unix.SchedAttr{Size: unix.SizeofSchedAttr, Policy: unix.SCHED_FIFO, Priority: 1},
		calm:   unix.SchedAttr{Size: unix.SizeofSchedAttr, Runtime: uint64(100 * time.Microsecond)},
	}
	for _, kind := range kinds {
		folder, err := unix.BytePtrFromString(d.folder(kind))
		if err != nil {
			return nil, err
		}
		p.folders = append(p.folders, folder)
	}
	if p.events, err = newInotify(); err != nil {
		return nil, err
	}
	p.waitFor = [2]unix.PollFd{{Fd: int32(p.events), Events: unix.POLLIN}, {Fd: int32(stop), Events: unix.POLLIN}}
	return p, nil
}

// run reports whether it may have real-time priority, and pins until it is stopped.
func (p *pinner) run(realTime chan<- bool) {
	runtime.LockOSThread() // left locked, so that the thread's settings end with it
	if unix.Gettid() == unix.Getpid() {
		// This thread never ends, and ps shows its priority as the process's.
		defer runtime.UnlockOSThread()
		var elsewhere sync.WaitGroup
		elsewhere.Go(func() { p.run(realTime) })
		elsewhere.Wait()
		return
	}
	_ = unix.SchedSetaffinity(0, &p.cpus)
	if attr, err := unix.SchedGetAttr(0, 0); err == nil {
		p.calm.Policy, p.calm.Nice, p.calm.Priority = attr.Policy, attr.Nice, attr.Priority
	}
	schedule(&p.calm)
	realTime <- p.mayBeUrgent()
	p.pinAll(!countersNeedRuntime())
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

// mayBeUrgent tries the real-time priority. Go never preempts a nosplit function.
//
//go:nosplit
//go:norace
func (p *pinner) mayBeUrgent() bool { return schedule(&p.urgent) && schedule(&p.calm) }

// The runtime keeps these two for outside use: go.dev/issue/67401.

//go:linkname entersyscall runtime.entersyscall
func entersyscall()

//go:linkname exitsyscall runtime.exitsyscall
func exitsyscall()

// pinAll and what it calls run where the runtime does not expect Go code. They must
// not allocate, store a pointer, or call anything that can grow the stack.
//
//go:norace
//go:nocheckptr
func (p *pinner) pinAll(leaveRuntime bool) {
	wait := syscall.Syscall6
	if leaveRuntime {
		wait = syscall.RawSyscall6
		entersyscall()
		schedule(&p.urgent)
	}
	for p.waitFor[1].Revents == 0 {
		_, _, errno := wait(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&p.waitFor)), uintptr(len(p.waitFor)), 0, 0, 0, 0)
		if errno != 0 && errno != unix.EINTR {
			break
		}
		size, _, errno := syscall.RawSyscall6(unix.SYS_READ, uintptr(p.events), uintptr(unsafe.Pointer(&p.buf)), pinnerRead, 0, 0, 0)
		for at := uintptr(0); errno == 0 && at < size; {
			event := (*unix.InotifyEvent)(unsafe.Pointer(&p.buf[at]))
			if event.Mask == unix.IN_CREATE {
				p.pin(event, &p.buf[at+unix.SizeofInotifyEvent])
			}
			at += unix.SizeofInotifyEvent + uintptr(event.Len)
		}
	}
	if leaveRuntime {
		schedule(&p.calm)
		exitsyscall()
	}
}

// pin opens a file and sends its record. A temporary name is unique, so it tries
// each folder rather than keep track of which watch is which.
//
//go:nosplit
//go:norace
//go:nocheckptr
func (p *pinner) pin(event *unix.InotifyEvent, name *byte) {
	const flags = unix.O_RDONLY | unix.O_CLOEXEC | unix.O_NONBLOCK | unix.O_NOFOLLOW
	here := unix.AT_FDCWD
	for _, path := range p.folders {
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
		if _, _, errno = syscall.RawSyscall6(unix.SYS_WRITE, uintptr(p.out), uintptr(unsafe.Pointer(event)), unsafe.Sizeof(pinRecord{}), 0, 0, 0); errno != 0 {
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
