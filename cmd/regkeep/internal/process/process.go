// Package process reads what Linux shows of another process in /proc.
package process

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/prometheus/procfs"
)

// Invocation is how a process was started.
type Invocation struct {
	// Args begins with the program's name.
	Args []string

	env      []string
	dir      string
	uid, gid int
	groups   []int
}

// ReadInvocation needs root, or the user of that process.
func ReadInvocation(pid int) (*Invocation, error) {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return nil, err
	}
	args, argsErr := proc.CmdLine()
	env, envErr := proc.Environ()
	dir, dirErr := proc.Cwd()
	status, statusErr := proc.NewStatus()
	groups, groupsErr := readGroups(pid)
	if err := cmp.Or(argsErr, envErr, dirErr, statusErr, groupsErr); err != nil {
		return nil, err
	}
	const effective = 1
	return &Invocation{
		Args: args, env: env, dir: dir,
		uid: int(status.UIDs[effective]), gid: int(status.GIDs[effective]), groups: groups,
	}, nil
}

// readGroups returns the supplementary groups, which procfs leaves out.
func readGroups(pid int) (groups []int, err error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return nil, err
	}
	_, line, _ := strings.Cut(string(status), "\nGroups:")
	line, _, _ = strings.Cut(line, "\n")
	for field := range strings.FieldsSeq(line) {
		group, err := strconv.Atoi(field)
		if err != nil {
			return nil, err
		}
		groups = append(groups, group)
	}
	return groups, nil
}

// Getenv is [os.Getenv] for that process.
func (i *Invocation) Getenv(name string) string {
	for _, setting := range i.env {
		if value, ok := strings.CutPrefix(setting, name+"="); ok {
			return value
		}
	}
	return ""
}

// Imitate gives the calling process the same working directory. If the caller is root, it
// also takes the same user and groups for good, so that it can read just the same files.
func (i *Invocation) Imitate() error {
	if err := os.Chdir(i.dir); err != nil {
		return err
	}
	if os.Geteuid() != 0 || i.uid == 0 {
		return nil
	}
	if err := syscall.Setgroups(i.groups); err != nil {
		return err
	}
	if err := syscall.Setgid(i.gid); err != nil {
		return err
	}
	return syscall.Setuid(i.uid)
}

// Files is what a process has open.
type Files struct {
	// Paths has a path for each file, and a text such as socket:[1234] for anything else.
	Paths []string
	// Listeners counts the TCP sockets on which it listens.
	Listeners int
}

// ReadFiles needs root, or the user of that process.
func ReadFiles(pid int) (files Files, err error) {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return files, err
	}
	files.Paths, err = proc.FileDescriptorTargets()
	if err != nil {
		return files, err
	}
	// The process may be in a network namespace of its own.
	network, err := procfs.NewFS(fmt.Sprintf("/proc/%d", pid))
	if err != nil {
		return files, err
	}
	v4, err := network.NetTCP() //nolint:staticcheck // netlink sees only the caller's network namespace
	if err != nil {
		return files, err
	}
	v6, err := network.NetTCP6() //nolint:staticcheck // as above
	if err != nil && !os.IsNotExist(err) {
		return files, err
	}
	const listening = 0x0A
	for _, socket := range slices.Concat(v4, v6) {
		if socket.St == listening && slices.Contains(files.Paths, fmt.Sprintf("socket:[%d]", socket.Inode)) {
			files.Listeners++
		}
	}
	return files, nil
}
