package consulconf

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Process is a running Consul agent.
type Process struct {
	// ID differs at each start of the agent.
	ID      string
	Started time.Time
	Args    []string
	// Root and Dir are where its root and its working directory can be reached from this process.
	Root, Dir string
}

// ErrNoProcess is returned if the agent runs as another user, in another container, or on a system without /proc.
var ErrNoProcess = errors.New("the Consul agent's process cannot be seen from regkeep's")

// Find returns the agent that has a data directory open. Of any other process it reads no arguments.
func Find(dataDir string) (Process, error) {
	// Every agent keeps this file open while it runs.
	snapshot, err := os.Stat(filepath.Join(dataDir, "serf", "local.snapshot"))
	if err != nil {
		return Process{}, fmt.Errorf("%w: %w", ErrNoProcess, err)
	}
	dirs, _ := filepath.Glob("/proc/[0-9]*") // the pattern is well formed
	for _, dir := range dirs {
		if name, _ := os.ReadFile(dir + "/comm"); !strings.Contains(string(name), "consul") {
			continue
		}
		open, _ := filepath.Glob(dir + "/fd/*")
		if slices.ContainsFunc(open, func(path string) bool {
			info, err := os.Stat(path)
			return err == nil && os.SameFile(info, snapshot)
		}) {
			return readProcess(dir)
		}
	}
	return Process{}, ErrNoProcess
}

func readProcess(dir string) (Process, error) {
	// Linux gives the start in hundredths of a second since the boot, in the twentieth field after the name.
	const tick, startField = 10 * time.Millisecond, 19
	args, argsErr := os.ReadFile(dir + "/cmdline")
	stat, statErr := os.ReadFile(dir + "/stat")
	uptime, uptimeErr := os.ReadFile("/proc/uptime")
	now := time.Now()
	if err := errors.Join(argsErr, statErr, uptimeErr); err != nil {
		return Process{}, fmt.Errorf("%w: %w", ErrNoProcess, err)
	}
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(fields) <= startField {
		return Process{}, ErrNoProcess
	}
	seconds, _, _ := strings.Cut(string(uptime), " ")
	up, uptimeErr := time.ParseDuration(seconds + "s")
	ticks, statErr := strconv.ParseInt(fields[startField], 10, 64)
	if err := errors.Join(statErr, uptimeErr); err != nil {
		return Process{}, fmt.Errorf("%w: %w", ErrNoProcess, err)
	}
	return Process{
		ID:      dir + "@" + fields[startField],
		Started: now.Add(time.Duration(ticks+1)*tick - up), // rounded up
		Args:    strings.Split(strings.TrimSuffix(string(args), "\x00"), "\x00"),
		Root:    dir + "/root",
		Dir:     dir + "/cwd",
	}, nil
}

// flag returns each value that the agent was given for a flag.
func (p Process) flag(name string) (values []string) {
	for i, arg := range p.Args {
		given, value, joined := strings.Cut(arg, "=")
		switch {
		case given != "-"+name && given != "--"+name:
		case joined:
			values = append(values, value)
		case i+1 < len(p.Args):
			values = append(values, p.Args[i+1])
		}
	}
	return values
}

// reach returns the path at which this process finds one of the agent's.
func (p Process) reach(path string) string {
	if filepath.IsAbs(path) {
		return p.Root + path
	}
	return p.Dir + "/" + path
}
