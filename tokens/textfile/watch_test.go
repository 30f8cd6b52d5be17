package textfile

import (
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

func write(t testing.TB, path, content string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

func TestAFileIsReadOnceItHasSettled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "file")
		timing := Timing{Quiet: 100 * time.Millisecond, Poll: time.Second, Again: time.Minute}
		var readings atomic.Int32
		var again atomic.Bool
		go Watch(t.Context(), timing, func() []Stamp { return []Stamp{Stat(path)} }, func() bool {
			readings.Add(1)
			return again.Load()
		})
		want := func(n int32, after time.Duration, when string) {
			t.Helper()
			time.Sleep(after)
			synctest.Wait()
			if got := readings.Load(); got != n {
				t.Fatalf("%s: %d readings, want %d", when, got, n)
			}
		}

		want(1, 0, "at the start")
		want(2, 10*time.Minute, "at rest")
		again.Store(true)
		write(t, path, "a")
		want(2, timing.Poll, "before the quiet time is over")
		write(t, path, "ab")
		want(2, timing.Quiet, "while it is still being written")
		want(3, timing.Quiet, "after a change")
		again.Store(false)
		want(4, 10*time.Minute, "after a reading that asked for another")
	})
}

// BenchmarkWatchAtRest follows 200 files as token files are followed, and reports the share of a core.
func BenchmarkWatchAtRest(b *testing.B) {
	const files, window = 200, 10 * time.Second
	dir, timing := b.TempDir(), Timing{Poll: 250 * time.Millisecond, Quiet: 25 * time.Millisecond, Again: 3 * time.Second}
	for i := range files {
		path := filepath.Join(dir, fmt.Sprint(i))
		write(b, path, "token")
		go Watch(b.Context(), timing, func() []Stamp { return []Stamp{Stat(path)} }, func() bool {
			_, err := Read(path, 100)
			return err == nil
		})
	}
	used := func() time.Duration {
		var usage syscall.Rusage
		if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
			b.Fatal(err)
		}
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	before := used()
	<-time.After(window)
	b.ReportMetric(100*float64(used()-before)/float64(window), "cpu-%")
}
