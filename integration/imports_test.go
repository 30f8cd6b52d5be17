package integration

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// importOrder lists every package of the product. Each may import only those after it.
var importOrder = strings.Fields(`
	cmd/regkeep cmd/regkeep/deploy cmd/regkeep/internal/undofile
	cmd/regkeep/internal/consulunit cmd/regkeep/internal/process cmd/regkeep/internal/cleanenv

	agent/setup/node agent/setup/servers agent/setup/terraform agent/setup/model agent/setup
	agent/audit agent/leaked agent/doctor agent/oneshot agent/policy agent agent/fleet agent/internal/metrics agent/control
	agent/internal/workloads agent/internal/tokenset agent/internal/slots agent/internal/health
	agent/internal/nodename agent/internal/consulconf agent/gateway agent/internal/xds agent/internal/crowd agent/connect agent/logs agent/config

	reconcile
	reconcile/inspect reconcile/leak reconcile/undo reconcile/orphan reconcile/internal/apply reconcile/internal/plan reconcile/internal/ttl
	reconcile/internal/extension reconcile/internal/intentlog reconcile/internal/observe reconcile/internal/tokenhealth
	reconcile/internal/queue reconcile/scope reconcile/internal/node reconcile/internal/task reconcile/report reconcile/guard

	registry/intent registry/definitions registry/nomad registry/rights registry/consul
	registry/datadir registry/datadir/internal/capture registry/datadir/internal/inotify registry

	tokens tokens/internal/vault tokens/internal/bearer tokens/internal/refusal
	tokens/internal/timing tokens/internal/lease tokens/internal/privatefile
	tokens/problem tokens/rolename tokens/secret tokens/textfile tokens/wait`)

// forbidden has imports that the order would allow, by the start of the importer's path.
var forbidden = map[string][]string{
	// These need no token's life, and so must not link Vault.
	"registry":  {"regkeep/tokens"},
	"reconcile": {"regkeep/tokens"},
	// Observing writes nothing, and these hold the writes.
	"reconcile/internal/observe": {"regkeep/registry/intent", "regkeep/reconcile/guard"},
	// Deciding is pure.
	"reconcile/internal/plan": {"context", "os", "net/http", "regkeep/reconcile/internal/observe", "regkeep/registry/datadir"},
	"reconcile/leak":          {"context", "os", "net/http"},
	"reconcile/scope":         {"context", "os", "net/http"},
	"reconcile/internal/node": {"context", "os", "net/http"},
	"tokens/internal/lease":   {"os", "net/http"},
	"registry/rights":         {"context", "os", "net/http", "time"},
}

func TestImportsPointDown(t *testing.T) {
	t.Parallel()
	out, err := exec.CommandContext(t.Context(), "go", "list", "-tags", "current,dist,soak,systemd,terraform", "-f",
		`{{.ImportPath}}|{{.Doc}}|{{join .Imports " "}}|{{join .TestImports " "}}`, "regkeep/...").Output()
	if err != nil || len(out) == 0 {
		t.Fatalf("go list: %v", err)
	}
	for line := range strings.Lines(string(out)) {
		fields := strings.Split(line, "|")
		pkg := strings.TrimPrefix(fields[0], "regkeep/")
		if fields[1] == "" {
			t.Errorf("%s has no package comment", pkg)
		}
		if !slices.Contains(importOrder, pkg) && !strings.HasPrefix(pkg, "integration") {
			t.Errorf("%s has no place in importOrder", pkg)
		}
		for _, imported := range strings.Fields(fields[2]) {
			checkImport(t, pkg, imported)
		}
		for _, imported := range strings.Fields(fields[3]) {
			if strings.HasPrefix(imported, "regkeep/") && imported != "regkeep/integration/cluster" { // for the stand-in
				checkImport(t, pkg, imported)
			}
		}
	}
}

func checkImport(t *testing.T, pkg, imported string) {
	t.Helper()
	for prefix, paths := range forbidden {
		if strings.HasPrefix(pkg, prefix) && slices.Contains(paths, imported) {
			t.Errorf("%s must not import %s", pkg, imported)
		}
	}
	switch inner, ours := strings.CutPrefix(imported, "regkeep/"); {
	case !ours || pkg == "integration":
	case strings.HasPrefix(pkg, "integration/"):
		if !strings.HasPrefix(inner, "integration/") {
			t.Errorf("%s must see regkeep from outside, and imports %s", pkg, inner)
		}
	case slices.Index(importOrder, inner) <= slices.Index(importOrder, pkg):
		t.Errorf("%s imports %s, which is not after it in importOrder", pkg, inner)
	}
}
