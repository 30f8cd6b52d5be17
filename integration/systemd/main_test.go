//go:build systemd

package systemd

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"regkeep/integration/cluster"
)

// isolatedVariable is set for the copy of the test binary that runs in the namespace.
const isolatedVariable = "REGKEEP_TEST_ISOLATED"

func TestMain(m *testing.M) {
	if os.Getenv(isolatedVariable) == "" {
		if err := runIsolated(); err != nil {
			log.Fatal(err)
		}
		return
	}
	// takeTurn is the limit. A -parallel on the command line is parsed later, and wins.
	if err := flag.Set("test.parallel", "100"); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

// turns limits the scenarios that run side by side. They mostly wait, so more fit than there are cores.
var turns = make(chan struct{}, 2*runtime.NumCPU())

// takeTurn is a scenario's t.Parallel. The main job takes no turn, so that the longest test starts first.
func takeTurn(t *testing.T) {
	t.Parallel()
	turns <- struct{}{}
	t.Cleanup(func() { <-turns })
}

// runIsolated runs this test binary again, in a network namespace of its own.
func runIsolated() error {
	if os.Getenv("SYSTEMD_ROOT") == "" || os.Getenv("REGKEEP_DEB") == "" || os.Getenv("RELEASED_DEB") == "" {
		return errors.New("run these tests with make test-systemd, which builds what they need")
	}
	if err := cluster.InstallServers(); err != nil {
		return err
	}
	// Outside the containers, the harness uses the package's binary too.
	unpacked, err := os.MkdirTemp("", "rk-deb")
	if err != nil {
		return err
	}
	defer os.RemoveAll(unpacked)
	if out, err := exec.Command("dpkg-deb", "-x", os.Getenv("REGKEEP_DEB"), unpacked).CombinedOutput(); err != nil {
		return fmt.Errorf("unpack REGKEEP_DEB: %w\n%s", err, out)
	}

	cmd := exec.Command("sh", append([]string{"-c", `ip link set lo up && exec "$@"`, "sh"}, os.Args...)...)
	cmd.Env = append(os.Environ(), isolatedVariable+"=1", "REGKEEP_BIN="+filepath.Join(unpacked, "usr/bin/regkeep"))
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread() // Pdeathsig fires when the forking thread ends.
	return cmd.Run()
}
