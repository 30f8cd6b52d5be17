package cluster

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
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

	plainBinary  = sync.OnceValues(func() (string, error) { return buildRegkeep(false) })
	racedBinary  = sync.OnceValues(func() (string, error) { return buildRegkeep(true) })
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

// buildRegkeep builds nothing if REGKEEP_BIN names another build, such as an earlier release.
func buildRegkeep(race bool) (string, error) {
	if binary := os.Getenv("REGKEEP_BIN"); binary != "" {
		return binary, nil
	}
	return build("./cmd/regkeep", race)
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
	// The tag is the Makefile's.
	cmd := exec.Command("go", "build", "-tags=urfave_cli_no_template", fmt.Sprintf("-race=%t", race), "-o", binary, pkg)
	cmd.Dir = root
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build %s: %w\n%s", pkg, err, out)
	}
	return binary, nil
}

// regkeepBinary has the race detector if this program has it, or if the regular expression in
// REGKEEP_RACE matches the test's name. The latter spares the harness its cost.
func (s *Sandbox) regkeepBinary() (string, error) {
	info, ok := debug.ReadBuildInfo()
	if ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return racedBinary()
	}
	pattern := os.Getenv("REGKEEP_RACE")
	test, named := s.t.(interface{ Name() string })
	if pattern == "" || !named {
		return plainBinary()
	}
	switch matches, err := regexp.MatchString(pattern, test.Name()); {
	case err != nil:
		return "", fmt.Errorf("REGKEEP_RACE: %w", err)
	case matches:
		return racedBinary()
	}
	return plainBinary()
}
