// Command keeper runs a program whose descendants outlive it on purpose, as
// Nomad's tasks do, and ends them all when the test is over.
//
//	keeper DIR PROGRAM [ARG...]
//
// Orphaned descendants become keeper's children. It passes SIGINT on to the
// program, and closes descriptor 3 when the program has ended. When its
// standard input closes, which also happens if the test binary is killed, it
// kills its children, detaches what they mounted below DIR, and exits.
package main

import (
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const endedFD = 3

func main() {
	if len(os.Args) < 3 {
		log.Fatal("usage: keeper DIR PROGRAM [ARG...]")
	}
	if err := run(os.Args[1], os.Args[2], os.Args[3:]); err != nil {
		log.Fatalf("keeper: %v", err)
	}
}

func run(dir, program string, args []string) error {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("become a subreaper: %w", err)
	}
	unix.CloseOnExec(endedFD)
	interrupts, deaths := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(interrupts, os.Interrupt)
	signal.Notify(deaths, unix.SIGCHLD)

	cmd := exec.Command(program, args...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Start(); err != nil {
		return err
	}
	over := make(chan struct{})
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		close(over)
	}()

	for running := true; ; {
		select {
		case <-interrupts:
			if running {
				_ = cmd.Process.Signal(os.Interrupt) // It may just have ended.
			}
		case <-deaths:
			if slices.Contains(reap(), cmd.Process.Pid) && running {
				running = false
				_ = unix.Close(endedFD)
			}
		case <-over:
			return errors.Join(killChildren(), unmountBelow(dir))
		}
	}
}

// reap collects the children that have ended, as init would. A restarted Nomad
// waits for the ID of a task's executor to vanish, which a zombie's never does.
func reap() (pids []int) {
	for {
		pid, err := unix.Wait4(-1, nil, unix.WNOHANG, nil)
		if err != nil || pid == 0 {
			return pids
		}
		pids = append(pids, pid)
	}
}

// killChildren goes on until none is left, since each one's death hands its own
// children to us. Only we reap them, so no ID can have passed to a stranger.
func killChildren() error {
	for {
		pids, err := children()
		if err != nil || len(pids) == 0 {
			return err
		}
		for _, pid := range pids {
			_ = unix.Kill(pid, unix.SIGKILL)
			_, _ = unix.Wait4(pid, nil, 0, nil) // If interrupted, the next round sees it.
		}
	}
}

func children() ([]int, error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	ours := fmt.Sprintf("\nPPid:\t%d\n", os.Getpid())
	var pids []int
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		status, err := os.ReadFile("/proc/" + entry.Name() + "/status")
		if err == nil && strings.Contains(string(status), ours) {
			pids = append(pids, pid)
		}
	}
	return pids, nil
}

// unmountBelow detaches the tmpfs that a Nomad run as root gives each task.
func unmountBelow(dir string) error {
	mounts, err := os.ReadFile("/proc/self/mounts")
	if err != nil {
		return err
	}
	for line := range strings.Lines(string(mounts)) {
		if point := strings.Fields(line)[1]; strings.HasPrefix(point, dir+"/") {
			_ = unix.Unmount(point, unix.MNT_DETACH) // Another keeper may have been first.
		}
	}
	return nil
}
