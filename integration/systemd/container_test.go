//go:build systemd

package systemd

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"regkeep/integration/cluster"
)

// container is a Debian that boots systemd. What it writes goes to the sandbox, and outlasts a reboot.
type container struct {
	t       *testing.T
	sandbox *cluster.Sandbox
	// binds has the files of this machine that the container sees, by their path in it.
	binds map[string]string

	nspawn *cluster.Command
	// systemd is the container's first process. It is nil while the container is off.
	systemd *os.Process
}

// inNamespace begins a script that runs in namespaces of its own, so that no mount reaches this
// machine and no process outlives the test binary. systemd needs a cgroup of the unified hierarchy.
const inNamespace = `
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup
cgroup=/sys/fs/cgroup/$(basename "$PWD")
`

const bootScript = inNamespace + `
mkdir -p "$cgroup" upper work root
echo $$ >"$cgroup/cgroup.procs"
mount -t overlay overlay -o "lowerdir=$SYSTEMD_ROOT,upperdir=$PWD/upper,workdir=$PWD/work" root
SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 SYSTEMD_NSPAWN_LOCK=0 systemd-nspawn --boot --directory=root --machine=node \
	--register=no --keep-unit --resolv-conf=off --link-journal=no --console=read-only "$@"
exit
`

const removeCgroupScript = inNamespace + `
[ ! -d "$cgroup" ] || find "$cgroup" -depth -type d -delete
`

func newContainer(t *testing.T, sandbox *cluster.Sandbox, binds map[string]string) *container {
	c := &container{t: t, sandbox: sandbox, binds: binds}
	t.Cleanup(c.removeCgroup)
	return c
}

func (c *container) startInNamespace(script string, args ...string) *cluster.Command {
	c.t.Helper()
	namespaces := []string{"--mount", "--propagation", "private", "--pid", "--kill-child", "--mount-proc"}
	return c.sandbox.StartBinary("unshare", []string{"SYSTEMD_ROOT=" + os.Getenv("SYSTEMD_ROOT")},
		slices.Concat(namespaces, []string{"sh", "-euc", script, "sh"}, args)...)
}

func (c *container) removeCgroup() {
	c.t.Helper()
	cluster.Eventually(c.t, "the container's cgroup is removed", func() error {
		if result := c.startInNamespace(removeCgroupScript).Result(); result.Code != 0 {
			return errors.New(result.Stderr)
		}
		return nil
	})
}

// boot returns once systemd takes commands. Its units may still be starting.
func (c *container) boot() {
	c.t.Helper()
	var flags []string
	for inside, outside := range c.binds {
		flags = append(flags, "--bind-ro="+outside+":"+inside)
	}
	c.nspawn = c.startInNamespace(bootScript, flags...)
	// Cleanups run in reverse, so the latest boot's runs first, and finds the container running.
	c.t.Cleanup(c.close)
	cluster.Eventually(c.t, "systemd has started", func() (err error) {
		if !c.nspawn.Running() {
			c.t.Fatalf("the container did not boot: %s", c.nspawn.Result())
		}
		c.systemd, err = findSystemd(c.nspawn.PID())
		return err
	})
	c.waitUntil("systemctl is-active basic.target")
}

// findSystemd looks among a process and its descendants.
func findSystemd(pid int) (*os.Process, error) {
	// A process that has just ended has no name and no children.
	if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)); string(name) == "systemd\n" {
		return os.FindProcess(pid)
	}
	children, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", pid))
	for field := range strings.FieldsSeq(string(children)) {
		child, _ := strconv.Atoi(field)
		if systemd, err := findSystemd(child); err == nil {
			return systemd, nil
		}
	}
	return nil, errors.New("there is no such process")
}

// powerOff shuts down in good order.
func (c *container) powerOff() {
	c.t.Helper()
	const poweroff = syscall.Signal(34 + 4) // SIGRTMIN+4, as in systemd(1)
	c.end(poweroff)
}

// cutPower ends every process at once.
func (c *container) cutPower() {
	c.t.Helper()
	c.end(syscall.SIGKILL)
}

func (c *container) end(signal os.Signal) {
	c.t.Helper()
	if err := c.systemd.Signal(signal); err != nil {
		c.t.Errorf("signal the container's systemd: %v", err)
	}
	c.systemd = nil
	c.nspawn.Wait()
	c.removeCgroup()
}

func (c *container) close() {
	if c.systemd == nil {
		return
	}
	defer c.cutPower()
	c.sandbox.ForbidSecrets("regkeep's journal", c.try("journalctl -t regkeep").Stdout)
	if !c.t.Failed() {
		return
	}
	for _, units := range []string{"'regkeep*'", "consul.service", "nomad.service"} {
		c.t.Logf("end of the journal of %s:\n%s", units, c.try("journalctl -n 40 -u "+units).Stdout)
	}
	c.t.Logf("regkeep status: %s", c.try("regkeep status"))
}

// try runs a script as root in the container. A command that fails, in a pipeline too, ends it.
func (c *container) try(script string) cluster.Result {
	c.t.Helper()
	env := []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/root", "TMPDIR=/tmp"}
	return c.sandbox.StartBinary("nsenter", env,
		"--all", "--target", strconv.Itoa(c.systemd.Pid),
		"bash", "-euo", "pipefail", "-c", "umask 022\n"+script).Result()
}

// run is try for a script that has to succeed. It returns what that printed.
func (c *container) run(script string) string {
	c.t.Helper()
	result := c.try(script)
	if result.Code != 0 {
		c.t.Fatalf("in the container:\n%s\n%s", script, result)
	}
	return strings.TrimSpace(result.Stdout)
}

// waitUntil runs a script until it succeeds.
func (c *container) waitUntil(script string) {
	c.t.Helper()
	cluster.Eventually(c.t, script, func() error {
		if result := c.try(script); result.Code != 0 {
			return errors.New(result.String())
		}
		return nil
	})
}

// write makes a file that everyone can read, with its directories.
func (c *container) write(path, content string) {
	c.t.Helper()
	c.run(fmt.Sprintf("install -D -m 644 /dev/stdin '%s' <<'END_OF_FILE'\n%s\nEND_OF_FILE", path, content))
}

// read returns a file's content. Unlike cat, it may be used on a file with secrets.
func (c *container) read(path string) string {
	c.t.Helper()
	root, err := os.OpenRoot(fmt.Sprintf("/proc/%d/root", c.systemd.Pid))
	if err != nil {
		c.t.Fatal(err)
	}
	defer root.Close()
	content, err := root.ReadFile(strings.TrimPrefix(path, "/"))
	if err != nil {
		c.t.Fatal(err)
	}
	return string(content)
}

// property returns one of a unit's properties, such as MainPID.
func (c *container) property(unit, name string) string {
	c.t.Helper()
	return c.run("systemctl show --value -p " + name + " " + unit)
}
