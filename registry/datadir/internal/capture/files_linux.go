package capture

import (
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// maxOpen bounds the open files while the caller is behind.
	maxOpen = 256
	// KeptByTrim is how many files stay open after Trim. The agent writes one file at
	// a time; the rest are those that the second thread opened after they were taken.
	KeptByTrim = 8
)

// Files holds the files that its threads have opened, until they are taken. It is
// not safe for concurrent use, except for RealTime.
//
// There are two threads, each on its own half of the CPUs. A hypervisor can
// take a CPU away for milliseconds, with whatever is waiting to run on it.
type Files struct {
	threads  []*thread
	running  sync.WaitGroup
	realTime bool
	pipe     [2]int     // carries a record for each file that a thread has opened
	open     []*os.File // oldest first, each under the temporary name that it had
}

// Start starts the threads. folders are all that will be given to Watch, and need
// not exist yet. With askRealTime false the threads never ask for real-time priority.
func Start(folders []string, askRealTime bool) (*Files, error) {
	f := &Files{realTime: true}
	if err := unix.Pipe2(f.pipe[:], unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
		return nil, fmt.Errorf("pipe: %w", err)
	}
	for _, cpus := range cpuHalves() {
		t, err := newThread(folders, cpus, f.pipe[1])
		if err != nil {
			f.Close()
			return nil, err
		}
		f.threads = append(f.threads, t)
	}
	granted := make(chan bool)
	for _, t := range f.threads {
		f.running.Go(func() { t.run(askRealTime, granted) })
		f.realTime = <-granted && f.realTime
	}
	return f, nil
}

// RealTime reports whether every thread was granted real-time priority.
func (f *Files) RealTime() bool { return f.realTime }

// Watch makes the threads open each file that is created in a folder from now on.
// It is idempotent. For a missing folder the error is fs.ErrNotExist.
func (f *Files) Watch(folder string) error {
	for _, t := range f.threads {
		if err := t.queue.WatchCreations(folder); err != nil {
			return err
		}
	}
	return nil
}

// Take returns the file that was created under this base name, or nil if it was not
// opened in time. The caller must close it.
func (f *Files) Take(name string) *os.File {
	f.collect()
	i := f.find(name)
	if i < 0 {
		return nil
	}
	file := f.open[i]
	f.open = slices.Delete(f.open, i, i+1)
	return file
}

// Has reports whether Take would return a file. Tests use it to wait for the threads.
func (f *Files) Has(name string) bool {
	f.collect()
	return f.find(name) >= 0
}

func (f *Files) find(name string) int {
	return slices.IndexFunc(f.open, func(file *os.File) bool { return file.Name() == name })
}

// collect moves the records from the pipe to the list of open files.
func (f *Files) collect() {
	var r record
	for {
		if _, err := unix.Read(f.pipe[0], r[:]); err != nil {
			return
		}
		fd, name := int(binary.NativeEndian.Uint32(r[:])), unix.ByteSliceToString(r[unix.SizeofInotifyEvent:])
		if f.find(name) >= 0 {
			_ = unix.Close(fd)
			continue
		}
		f.open = append(f.open, os.NewFile(uintptr(fd), name))
		f.keepNewest(maxOpen)
	}
}

// Trim closes the files that nobody will take. The caller must have taken those of
// all the writes that it knows of.
func (f *Files) Trim() { f.keepNewest(KeptByTrim) }

func (f *Files) keepNewest(count int) {
	old := max(len(f.open)-count, 0)
	for _, file := range f.open[:old] {
		_ = file.Close()
	}
	f.open = slices.Delete(f.open, 0, old)
}

// Close stops the threads, waits for them, and closes the files that were not taken.
func (f *Files) Close() {
	for _, t := range f.threads {
		t.queue.Interrupt()
	}
	f.running.Wait()
	f.collect()
	f.keepNewest(0)
	for _, t := range f.threads {
		t.queue.Close()
	}
	_ = unix.Close(f.pipe[0])
	_ = unix.Close(f.pipe[1])
}

// cpuHalves splits the CPUs that the process may use. It returns one set if
// there is only one CPU, and an empty one if the kernel does not say.
func cpuHalves() []unix.CPUSet {
	var all, half unix.CPUSet
	if err := unix.SchedGetaffinity(0, &all); err != nil || all.Count() < 2 {
		return []unix.CPUSet{all}
	}
	for cpu := 0; half.Count() < all.Count(); cpu++ {
		if all.IsSet(cpu) {
			all.Clear(cpu)
			half.Set(cpu)
		}
	}
	return []unix.CPUSet{half, all}
}
