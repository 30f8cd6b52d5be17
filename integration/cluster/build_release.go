package cluster

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"sync"
)

// release is the commit of the latest release.
const release = "83f2847"

var releasedBinary = sync.OnceValues(func() (string, error) {
	root, err := moduleRoot()
	if err != nil {
		return "", err
	}
	dir, err := buildDir()
	if err != nil {
		return "", err
	}
	source := filepath.Join(dir, "release")
	for _, args := range [][]string{
		{"git", "clone", "-q", "--shared", "--no-checkout", root, source},
		{"git", "-C", source, "checkout", "-q", release},
		{"go", "-C", source, "build", "-o", "regkeep", "./cmd/regkeep"},
	} {
		if out, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
			return "", fmt.Errorf("build the release %s, which needs a clone with its history: %w\n%s", release, err, out)
		}
	}
	return filepath.Join(source, "regkeep"), nil
})

// ReleasedRegkeep returns the binary of the latest release.
func (s *Sandbox) ReleasedRegkeep() string {
	s.t.Helper()
	binary, err := releasedBinary()
	s.must(err)
	return binary
}
