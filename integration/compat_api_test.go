package integration

import (
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// The record of the Go API is a package that uses every exported name with its
// exact type. So the compiler decides what is compatible, and it sees through aliases.
func TestCompatibleGoAPI(t *testing.T) {
	t.Parallel()
	if *recordRelease != "" {
		source, err := describeGoAPI(publicPackages(t))
		if err != nil {
			t.Fatal(err)
		}
		writeRecordFile(t, "api/api.go", source)
	}
	for _, release := range recordedReleases(t) {
		source := strings.Split(readRecordFile(t, release, "api", "api.go"), "\n")
		out, err := exec.CommandContext(t.Context(), "go", "build", "-gcflags=-e", "./"+filepath.Join(release, "api")).CombinedOutput()
		if err == nil {
			continue
		}
		t.Errorf("code written for %s no longer compiles: %v\n%s", release, err, out)
		for _, match := range regexp.MustCompile(`api\.go:(\d+):`).FindAllStringSubmatch(string(out), -1) {
			line, _ := strconv.Atoi(match[1])
			t.Logf("line %d is: %s", line, strings.TrimSpace(source[line-1]))
		}
	}
}

// A release can be recorded only if its description compiles.
func TestGoAPICanBeRecorded(t *testing.T) {
	t.Parallel()
	compiledDescription(t, publicPackages(t))
}

func TestGoAPINamesInternalTypesByTheirAliases(t *testing.T) {
	t.Parallel()
	const fixture = "regkeep/integration/testdata/aliases"
	source := compiledDescription(t, loadPackages(t, fixture, func(path string) bool { return path == fixture }))
	for _, want := range []string{
		"var _ *map[aliases.Kind][]*aliases.Entry = &new(aliases.Entry).Children",
		"Equal(other aliases.Entry) bool",
		"Add(children ...aliases.Entry)",
		"Find(aliases.Kind) aliases.List[aliases.Entry]",
	} {
		if !strings.Contains(source, want) {
			t.Errorf("the description lacks %q:\n%s", want, source)
		}
	}

	const leaky = fixture + "/leaky"
	_, err := describeGoAPI(loadPackages(t, leaky, func(path string) bool { return path == leaky }))
	if err == nil || !strings.Contains(err.Error(), "leaky.New") {
		t.Errorf("an internal type without an alias gives %v", err)
	}
}

// compiledDescription describes the packages, and builds the result in a directory
// from which no internal package may be imported.
func compiledDescription(t *testing.T, packages []*types.Package) string {
	t.Helper()
	source, err := describeGoAPI(packages)
	if err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(t.TempDir(), "api.go")
	if err := os.WriteFile(path, []byte(source), 0o600); err != nil {
		t.Fatal(err)
	}
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-gcflags=-e", path).CombinedOutput(); err != nil {
		t.Fatalf("the description does not compile: %v\n%s", err, out)
	}
	return source
}

func isInternal(path string) bool { return slices.Contains(strings.Split(path, "/"), "internal") }

// publicPackages loads the packages that another module may import.
func publicPackages(t *testing.T) []*types.Package {
	t.Helper()
	return loadPackages(t, "regkeep/...", func(path string) bool {
		parts := strings.Split(path, "/")
		return parts[0] == "regkeep" && parts[1] != "integration" && parts[1] != "cmd" && !isInternal(path)
	})
}

// loadPackages loads the wanted ones of the packages that match a pattern and their dependencies.
func loadPackages(t *testing.T, pattern string, wanted func(path string) bool) (packages []*types.Package) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "go", "list", "-export", "-deps", "-f", "{{.ImportPath}}={{.Export}}", pattern).Output()
	if err != nil {
		t.Fatalf("go list: %v", err)
	}
	compiled := map[string]string{}
	for line := range strings.Lines(string(out)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), "=")
		compiled[path] = file
	}
	loader := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(compiled[path]) })
	for _, path := range slices.Sorted(maps.Keys(compiled)) {
		if !wanted(path) {
			continue
		}
		pkg, err := loader.Import(path)
		if err != nil {
			t.Fatal(err)
		}
		packages = append(packages, pkg)
	}
	return packages
}
