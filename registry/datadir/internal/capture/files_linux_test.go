package capture

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// start watches a new folder.
func start(t *testing.T, askRealTime bool) (f *Files, folder string) {
	t.Helper()
	folder = t.TempDir()
	f, err := Start([]string{folder}, askRealTime)
	must(t, err)
	t.Cleanup(f.Close)
	must(t, f.Watch(folder))
	return f, folder
}

// waitForRecord returns once the pipe has a record to read.
func waitForRecord(t *testing.T, f *Files) {
	t.Helper()
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(f.pipe[0]), Events: unix.POLLIN}}, int(time.Minute.Milliseconds()))
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if ready != 1 {
			t.Fatalf("no thread opened the file within a minute (%v)", err)
		}
		return
	}
}

// create writes a file, and waits until a thread has opened it.
func create(t *testing.T, f *Files, path, content string) {
	t.Helper()
	must(t, os.WriteFile(path, []byte(content), 0o600))
	for !f.Has(filepath.Base(path)) {
		waitForRecord(t, f)
	}
}

func TestADeletedFileCanBeRead(t *testing.T) {
	f, folder := start(t, true)
	path := filepath.Join(folder, "a.tmp")
	create(t, f, path, "content")
	must(t, os.Remove(path))

	file := f.Take("a.tmp")
	defer file.Close()
	content, err := io.ReadAll(file)
	if err != nil || string(content) != "content" {
		t.Errorf("read %q, %v", content, err)
	}
	if f.Take("b.tmp") != nil {
		t.Error("got a file that was never created")
	}
}

func TestFilesThatAreNotTakenAreBounded(t *testing.T) {
	f, folder := start(t, true)
	for i := range 2 * maxOpen {
		create(t, f, filepath.Join(folder, strconv.Itoa(i)), "")
	}
	if len(f.open) > maxOpen {
		t.Errorf("%d files are open", len(f.open))
	}
	f.Trim()
	if len(f.open) > KeptByTrim {
		t.Errorf("%d files are open after Trim", len(f.open))
	}
}

func TestThreadsShareNoCPU(t *testing.T) {
	var all unix.CPUSet
	must(t, unix.SchedGetaffinity(0, &all))
	halves := cpuHalves()
	if len(halves) != min(all.Count(), 2) {
		t.Fatalf("got %d threads for %d CPUs", len(halves), all.Count())
	}
	first, last := halves[0], halves[len(halves)-1]
	for i := range all {
		if first[i]|last[i] != all[i] || len(halves) == 2 && first[i]&last[i] != 0 || last.Count() == 0 {
			t.Fatalf("%x and %x do not divide %x", first, last, all)
		}
	}
}
