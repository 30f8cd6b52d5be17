package integration

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

func TestImportsPointDown(t *testing.T) {
	t.Parallel()
	layers := []string{"integration", "cmd", "agent", "reconcile", "registry", "tokens"}
	layer := func(pkg string) int { return slices.Index(layers, strings.Split(pkg, "/")[1]) }
	out, err := exec.CommandContext(t.Context(), "go", "list", "-tags", "soak,dist", "-f",
		`{{.ImportPath}}|{{.Doc}}|{{join .Imports " "}}|{{join .TestImports " "}}`, "regkeep/...").Output()
	if err != nil || len(out) == 0 {
		t.Fatalf("go list: %v", err)
	}
	for line := range strings.Lines(string(out)) {
		fields := strings.Split(line, "|")
		pkg := fields[0]
		if layer(pkg) < 0 {
			t.Errorf("%s is in no layer", pkg)
		}
		if fields[1] == "" {
			t.Errorf("%s has no package comment", pkg)
		}
		for _, imported := range strings.Fields(fields[2] + " " + fields[3]) {
			switch {
			case !strings.HasPrefix(imported, "regkeep/"):
			case layer(imported) < layer(pkg):
				t.Errorf("%s imports %s, which is above it", pkg, imported)
			case strings.HasPrefix(pkg, "regkeep/integration/") && layer(imported) != layer(pkg):
				t.Errorf("%s must judge regkeep from outside, and imports %s", pkg, imported)
			}
		}
	}
}
