package integration

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// The TestCompatible tests hold this build to the record of each release.
// They pass whatever has been added. A record has:
//
//   - state/: a state directory. Its tokens are dead, so the test puts living ones in a copy.
//   - cleanup-undo.json and extended-token.txt: the undo file and the expired token that go with it.
//   - printed/: what init printed. The state is opened under those policies.
//   - commands.txt: commands, their flags, and the files of init.
//   - settings.txt: defaults, and each setting as a flag, a key and a variable.
//   - output.txt: exit codes, JSON fields, metrics and routes.
//   - problems.txt: problem codes, each of which is provoked.
//   - manual.txt: the fields, codes, alerts and metrics that the manual names.
//
// Only what the tests observe is recorded. So before `make record`, cover what is new in
// settingSamples, observeInit, problemCauses, outputRig, recordPrinted, recordState and openRecordedState.
// Never record an old release again. Change a line only if it was a wrong result.
var recordRelease = flag.String("record", "", "have the TestCompatible tests record this build as the release `NAME` first")

const releasesDir = "testdata/releases"

// recordedReleases returns the directory of each release's record.
func recordedReleases(t *testing.T) []string {
	t.Helper()
	dirs, err := filepath.Glob(filepath.Join(releasesDir, "*"))
	if err != nil || len(dirs) == 0 {
		t.Fatalf("no release is recorded in %s: %v", releasesDir, err)
	}
	return dirs
}

func writeRecordFile(t *testing.T, name, content string) {
	t.Helper()
	path := filepath.Join(releasesDir, *recordRelease, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
}

func readRecordFile(t *testing.T, elem ...string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(elem...))
	if err != nil || len(content) == 0 {
		t.Fatalf("the record %s is missing or empty: %v", filepath.Join(elem...), err)
	}
	return string(content)
}

// hasRecordFile tells the releases that have a feature from those that lack it.
func hasRecordFile(elem ...string) bool {
	_, err := os.Stat(filepath.Join(elem...))
	return err == nil
}

// observed is what a test has seen this build do, one line for each thing.
type observed map[string]bool

func (o observed) add(format string, args ...any) { o[fmt.Sprintf(format, args...)] = true }

// coversRecord fails for each line of a release's file that was not observed.
// What was observed beyond that is an addition, and passes.
func (o observed) coversRecord(t *testing.T, file string) {
	t.Helper()
	if *recordRelease != "" && !t.Failed() {
		writeRecordFile(t, file, strings.Join(slices.Sorted(maps.Keys(o)), "\n")+"\n")
	}
	for _, release := range recordedReleases(t) {
		for line := range strings.SplitSeq(strings.TrimSpace(readRecordFile(t, release, file)), "\n") {
			if !o[line] {
				t.Errorf("%s has this, which no longer holds: %s", filepath.Join(release, file), line)
			}
		}
	}
}
