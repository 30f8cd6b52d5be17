package capture

import (
	"encoding/binary"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
)

// requireRealTime fails the test if this process may not have real-time priority.
// It tries that on a child process, so that it relies on none of the code under test.
func requireRealTime(t *testing.T) {
	t.Helper()
	child := exec.Command("sleep", "60")
	must(t, child.Start())
	err := unix.SchedSetAttr(child.Process.Pid, &unix.SchedAttr{Policy: unix.SCHED_FIFO, Priority: 1}, 0)
	_ = child.Process.Kill()
	_ = child.Wait() // it reports the kill
	if err != nil {
		t.Fatalf("this test needs real-time priority, and the kernel refuses it: %v; "+
			"run it as root or with `ulimit -r` at 1 or more, in a cgroup that has a real-time budget", err)
	}
}

// waitUntilLooping returns once every thread has opened a file. From then until
// Close, each keeps the priority at which it waits for files.
func waitUntilLooping(t *testing.T, f *Files, folder string) {
	t.Helper()
	must(t, os.WriteFile(filepath.Join(folder, "a.tmp"), nil, 0o600))
	for range f.threads {
		waitForRecord(t, f)
		var r record
		_, err := unix.Read(f.pipe[0], r[:])
		must(t, err)
		must(t, unix.Close(int(binary.NativeEndian.Uint32(r[:]))))
	}
}

// countRealTimeThreads asks the kernel how many threads of this process have the
// lowest real-time priority.
func countRealTimeThreads(t *testing.T) (count int) {
	t.Helper()
	tasks, err := os.ReadDir("/proc/self/task")
	must(t, err)
	for _, task := range tasks {
		id, err := strconv.Atoi(task.Name())
		must(t, err)
		attr, err := unix.SchedGetAttr(id, 0) // fails for a thread that has just ended
		if err == nil && attr.Policy == unix.SCHED_FIFO && attr.Priority == 1 {
			count++
		}
	}
	return count
}

func TestThreadsWaitAtRealTimePriority(t *testing.T) {
	requireRealTime(t)
	f, folder := start(t, true)
	waitUntilLooping(t, f, folder)

	want := len(f.threads)
	if testing.CoverMode() != "" && countersNeedRuntime() {
		t.Log("with both -cover and -race the threads stay in the runtime, and must not have the priority there")
		want = 0
	}
	if got := countRealTimeThreads(t); got != want || !f.RealTime() {
		t.Errorf("%d threads have real-time priority, want %d; RealTime is %t", got, want, f.RealTime())
	}
}

func TestRealTimePriorityCanBeTurnedOff(t *testing.T) {
	f, folder := start(t, false)
	waitUntilLooping(t, f, folder)

	if got := countRealTimeThreads(t); got != 0 || f.RealTime() {
		t.Errorf("%d threads have real-time priority, want none; RealTime is %t", got, f.RealTime())
	}
}
