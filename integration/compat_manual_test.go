package integration

import (
	"testing"

	"regkeep/integration/cluster"
)

// Some fields, codes and metrics appear too rarely for the other tests to provoke them all. The
// manual must go on naming them; other tests hold the runbook and the table of metrics to the code.
func TestCompatibleManual(t *testing.T) {
	t.Parallel()
	s, seen := cluster.NewSandbox(t), observed{}
	for page, pattern := range map[string]string{
		"runbook.md":  "(?m)^\\| `([\\w-]+)` \\|",
		"metrics.md":  "`([a-z_]+)`",
		"commands.md": "`([a-z][a-z_-]*)`",
	} {
		for _, name := range submatches(pattern, s.ReadFile("../docs/"+page)) {
			seen.add("%s has %s", page, name)
		}
	}
	seen.coversRecord(t, "manual.txt")
}
