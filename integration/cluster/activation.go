package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// StartActivated is [Daemon.Start] with listening sockets passed as systemd
// passes them. The caller keeps them open between starts, as systemd does.
func (d *Daemon) StartActivated(sockets ...*os.File) {
	c := d.agent.c
	c.t.Helper()
	binary, err := d.agent.c.regkeepBinary()
	c.must(err)
	log := c.unique("regkeep") + ".stderr"
	c.mu.Lock()
	c.outputs = append(c.outputs, c.Path(log))
	c.mu.Unlock()
	c.showOnFailure(log)

	// Only the child knows its process ID, which it has to find in LISTEN_PID.
	cmd := c.command("/bin/sh", append([]string{"-c", `LISTEN_PID=$$ exec "$@"`, "sh", binary}, d.args()...)...)
	cmd.Env = slices.Concat(cmd.Env, d.Env, []string{fmt.Sprint("LISTEN_FDS=", len(sockets))})
	cmd.ExtraFiles = sockets
	d.Command = &Command{Process: c.spawnLogged(cmd, log), stdout: os.DevNull, stderr: filepath.Join(c.Dir, log)}
}
