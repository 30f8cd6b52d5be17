package cluster

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
)

var plainBinary = sync.OnceValues(func() (string, error) {
	if !raceEnabled() || os.Getenv("REGKEEP_BIN") != "" {
		return regkeepBinary()
	}
	dir, err := buildDir()
	if err != nil {
		return "", err
	}
	binary := filepath.Join(dir, "regkeep-plain")
	if out, err := exec.Command("go", "build", "-o", binary, "regkeep/cmd/regkeep").CombinedOutput(); err != nil {
		return "", fmt.Errorf("build regkeep: %w\n%s", err, out)
	}
	return binary, nil
})

// PlainRegkeep returns a binary without the race detector, for tests of memory.
func (s *Sandbox) PlainRegkeep() string {
	s.t.Helper()
	binary, err := plainBinary()
	s.must(err)
	return binary
}
