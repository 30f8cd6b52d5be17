package datadir

import (
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// mostPins bounds the open files while the mirror is behind.
	mostPins = 256
	// sparePins is how many pins outlast trim. The agent writes one file at a time;
	// the rest are second pins that came after the first was taken.
	sparePins = 8
)

// pin is a temporary file, opened while it still had its name.
type pin struct {
	name string
	file *os.File
}

// pinboard holds the pins that its pinners make, until the mirror takes them.
//
// There are two pinners, each on its own half of the CPUs. A hypervisor can
// take a CPU away for milliseconds, with whatever is waiting to run on it.
type pinboard struct {
	pinners  []*pinner
	running  sync.WaitGroup
	realTime bool
	pipe     [2]int // carries a pinRecord for each pin
	pins     []pin  // oldest first
}

// newPinboard starts the pinners, which run until stop is readable.
func newPinboard(d Dir, stop int) (*pinboard, error) {
	b := &pinboard{realTime: true}
	if err := unix.Pipe2(b.pipe[:], unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
		return nil, fmt.Errorf("pipe: %w", err)
	}
	for _, cpus := range cpuHalves() {
		p, err := newPinner(d, cpus, stop, b.pipe[1])
		if err != nil {
			b.close()
			return nil, err
		}
		b.pinners = append(b.pinners, p)
	}
	realTime := make(chan bool)
	for _, p := range b.pinners {
		b.running.Go(func() { p.run(realTime) })
		b.realTime = <-realTime && b.realTime
	}
	return b, nil
}

// watch makes the pinners follow a folder.
func (b *pinboard) watch(path string) error {
	for _, p := range b.pinners {
		if _, err := addWatch(p.events, path, unix.IN_CREATE); err != nil {
			return err
		}
	}
	return nil
}

// take returns the file that had this temporary name, or nil if it was not pinned.
func (b *pinboard) take(name string) *os.File {
	b.collect()
	i := b.find(name)
	if i < 0 {
		return nil
	}
	file := b.pins[i].file
	b.pins = slices.Delete(b.pins, i, i+1)
	return file
}

func (b *pinboard) find(name string) int {
	return slices.IndexFunc(b.pins, func(p pin) bool { return p.name == name })
}

func (b *pinboard) collect() {
	var record pinRecord
	for {
		if _, err := unix.Read(b.pipe[0], record[:]); err != nil {
			return
		}
		fd, name := int(binary.NativeEndian.Uint32(record[:])), unix.ByteSliceToString(record[unix.SizeofInotifyEvent:])
		if b.find(name) >= 0 {
			_ = unix.Close(fd)
			continue
		}
		b.pins = append(b.pins, pin{name, os.NewFile(uintptr(fd), name)})
		b.keepNewest(mostPins)
	}
}

// trim closes the pins that nobody will take. The mirror must have caught up.
func (b *pinboard) trim() { b.keepNewest(sparePins) }

func (b *pinboard) keepNewest(count int) {
	old := max(len(b.pins)-count, 0)
	for _, p := range b.pins[:old] {
		_ = p.file.Close()
	}
	b.pins = slices.Delete(b.pins, 0, old)
}

// close waits for the pinners, which must have been stopped.
func (b *pinboard) close() {
	b.running.Wait()
	b.collect()
	b.keepNewest(0)
	for _, p := range b.pinners {
		_ = unix.Close(p.events)
	}
	_ = unix.Close(b.pipe[0])
	_ = unix.Close(b.pipe[1])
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
