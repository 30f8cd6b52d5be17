package textfile

import (
	"os"
	"path/filepath"
	"testing"
)

func TestOnlyAFilesOwnLeftoversAreRemoved(t *testing.T) {
	dir := t.TempDir()
	temporary := map[string]string{}
	for _, name := range []string{"team1", "team10", "team1.new-1"} {
		f, err := os.CreateTemp(dir, temporaryPrefix(name))
		if err != nil {
			t.Fatal(err)
		}
		temporary[name] = f.Name()
		_ = f.Close()
	}

	RemoveLeftovers(filepath.Join(dir, "team1"))

	for name, path := range temporary {
		if _, err := os.Stat(path); (err != nil) != (name == "team1") {
			t.Errorf("the temporary file of %s: %v", name, err)
		}
	}
}
