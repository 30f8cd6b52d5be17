package textfile

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func write(t *testing.T, path, content string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

func TestWithoutEventsTheFileIsPolled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "file")
		timing := Timing{Quiet: 100 * time.Millisecond, MaxDelay: time.Second, Poll: time.Second, SlowPoll: time.Minute}
		var readings atomic.Int32
		var again atomic.Bool
		go new(watcher).run(t.Context(), timing, func() Targets { return FileTargets(path) }, func() bool {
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

		want(1, 10*time.Minute, "at rest")
		again.Store(true)
		write(t, path, "a")
		want(1, timing.Poll, "before the quiet time is over")
		want(2, timing.Quiet, "after a change")
		again.Store(false)
		want(3, 10*time.Minute, "after a reading that asked for another")
	})
}
