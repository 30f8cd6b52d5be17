package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// Usage is what a process has used so far.
type Usage struct {
	CPU             time.Duration
	RSSMiB, PeakMiB float64
	WrittenBytes    float64
}

// Usage returns what the agent's process has used.
func (a *Agent) Usage() Usage { return a.process.Usage(a.t) }

// Usage reads the kernel's accounts of the process.
func (p *Process) Usage(t TB) Usage {
	t.Helper()
	dir := fmt.Sprintf("/proc/%d", p.PID())
	// number returns the number that follows a label in a file.
	number := func(path, label string) float64 {
		content, err := os.ReadFile(path)
		_, rest, _ := strings.Cut(string(content), label)
		if err != nil || len(strings.Fields(rest)) == 0 {
			t.Fatalf("no %q in %s: %v", label, path, err)
		}
		value, _ := strconv.ParseFloat(strings.Fields(rest)[0], 64)
		return value
	}
	usage := Usage{
		RSSMiB: number(dir+"/status", "VmRSS:") / 1024, PeakMiB: number(dir+"/status", "VmHWM:") / 1024,
		WrittenBytes: number(dir+"/io", "\nwrite_bytes:"),
	}
	// The scheduler counts nanoseconds; the figure in "stat" is sampled by ticks.
	threads, _ := filepath.Glob(dir + "/task/*/schedstat")
	for _, thread := range threads {
		usage.CPU += time.Duration(number(thread, ""))
	}
	return usage
}
