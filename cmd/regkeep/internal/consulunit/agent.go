package consulunit

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"regkeep/agent/config"
	"regkeep/cmd/regkeep/internal/process"
	"regkeep/registry/consul"
)

// Agent is a Consul agent that systemd runs.
type Agent struct {
	Unit, TokensFile string
	API              config.Address
}

// unitState is what systemd says of a service.
type unitState struct {
	active, sub, result string
	hasJob              bool
	pid                 int
	startedAt           time.Duration
}

func (a Agent) look(ctx context.Context) (sighting, error) {
	unit, err := a.readUnit(ctx)
	if err != nil {
		return sighting{}, err
	}
	s := sighting{startedAt: unit.startedAt}
	s.phase, err = unit.phase(func() (bool, error) { return a.isClosed(ctx, unit.pid) })
	if err != nil {
		return sighting{}, err
	}
	if info, err := os.Stat(a.TokensFile); err == nil {
		s.written, s.age = info.ModTime(), time.Since(info.ModTime())
	}
	var now unix.Timespec
	err = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	s.at = time.Duration(now.Nano())
	return s, err
}

// phase calls isClosed only if the agent's process is running.
func (u unitState) phase(isClosed func() (bool, error)) (phase, error) {
	if u.active == "failed" && u.result == "timeout" && !u.hasJob {
		return timedOut, nil
	}
	// With a job, an active unit is about to be stopped or restarted, and its process is the old one.
	settled := u.active == "active" && !u.hasJob
	starting := u.active == "activating" && strings.HasPrefix(u.sub, "start")
	if u.pid == 0 || !settled && !starting {
		return idle, nil
	}
	switch waiting, err := isClosed(); {
	case err != nil:
		return idle, err
	case waiting:
		return closed, nil
	case settled:
		return started, nil
	}
	return idle, nil
}

func (a Agent) isClosed(ctx context.Context, pid int) (bool, error) {
	if !a.apiRefuses(ctx) {
		return false, nil
	}
	files, err := process.ReadFiles(pid)
	if err != nil {
		return false, fmt.Errorf("read the open files of %s: %w", a.Unit, err)
	}
	isServer := slices.ContainsFunc(files.Paths, func(path string) bool { return strings.Contains(path, "/raft/") })
	// Consul 1.7 opens its gossip port before it asks for a certificate.
	return files.Listeners <= 1 && !isServer, nil
}

// apiRefuses reports whether nothing listens at the agent's address. It sends nothing.
func (a Agent) apiRefuses(ctx context.Context) bool {
	network, address := "tcp", net.JoinHostPort(a.API.URL.Hostname(), cmp.Or(a.API.URL.Port(), a.API.URL.Scheme))
	if a.API.Socket != "" {
		network, address = "unix", a.API.Socket
	}
	dialer := net.Dialer{Timeout: 5 * time.Second}
	conn, err := dialer.DialContext(ctx, network, address)
	if err == nil {
		_ = conn.Close()
	}
	return consul.NotListening(err)
}

func (a Agent) readUnit(ctx context.Context) (unitState, error) {
	const properties = "ActiveState,SubState,Result,Job,MainPID,ExecMainStartTimestampMonotonic"
	out, err := systemctl(ctx, "show", "-p", properties, "--", a.Unit)
	text, number := map[string]string{}, map[string]int64{}
	for line := range strings.Lines(out) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		text[name] = value
		number[name], _ = strconv.ParseInt(value, 10, 64) // It is zero for what is not set.
	}
	return unitState{
		active: text["ActiveState"], sub: text["SubState"], result: text["Result"],
		hasJob: number["Job"] != 0, pid: int(number["MainPID"]),
		startedAt: time.Duration(number["ExecMainStartTimestampMonotonic"]) * time.Microsecond,
	}, err
}

func systemctl(ctx context.Context, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, "systemctl", append([]string{"--no-ask-password"}, args...)...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("systemctl %s: %w: %s", strings.Join(args, " "), err, strings.TrimSpace(string(out)))
	}
	return string(out), nil
}
