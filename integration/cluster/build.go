package cluster

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

var (
	moduleRoot = sync.OnceValues(func() (string, error) {
		out, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}").Output()
		if err != nil {
			return "", fmt.Errorf("find the regkeep checkout (run this inside it): %w", err)
		}
		return strings.TrimSpace(string(out)), nil
	})

	// Each run builds into its own directory, so that two runs cannot swap binaries.
	buildDir = sync.OnceValues(func() (string, error) { return os.MkdirTemp("", "rk-bin") })

	// REGKEEP_BIN runs the tests against another build, such as an earlier release.
	regkeepBinary = sync.OnceValues(func() (string, error) {
		if binary := os.Getenv("REGKEEP_BIN"); binary != "" {
			return binary, nil
		}
		return build("./cmd/regkeep", raceEnabled())
	})
	plainBinary = sync.OnceValues(func() (string, error) {
		if !raceEnabled() || os.Getenv("REGKEEP_BIN") != "" {
			return regkeepBinary()
		}
		return build("./cmd/regkeep", false)
	})
	keeperBinary = sync.OnceValues(func() (string, error) { return build("./integration/cluster/keeper", false) })
)

// RemoveBuilds deletes the binaries built for this run. Call it last in main or TestMain.
func RemoveBuilds() {
	if dir, err := buildDir(); err == nil {
		_ = os.RemoveAll(dir) // At worst it stays in the temporary directory.
	}
}

// PlainRegkeep returns a binary without the race detector, for tests of memory.
func (s *Sandbox) PlainRegkeep() string {
	s.t.Helper()
	binary, err := plainBinary()
	s.must(err)
	return binary
}

func build(pkg string, race bool) (string, error) {
	root, err := moduleRoot()
	if err != nil {
		return "", err
	}
	dir, err := buildDir()
	if err != nil {
		return "", err
	}
	if race {
		dir = filepath.Join(dir, "race")
	}
	binary := filepath.Join(dir, filepath.Base(pkg))
	cmd := exec.Command("go", "build", fmt.Sprintf("-race=%t", race), "-o", binary, pkg)
	cmd.Dir = root
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build %s: %w\n%s", pkg, err, out)
	}
	return binary, nil
}

// raceEnabled reports whether regkeep gets the race detector. REGKEEP_RACE=1 spares the harness its cost.
func raceEnabled() bool {
	if os.Getenv("REGKEEP_RACE") == "1" {
		return true
	}
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
