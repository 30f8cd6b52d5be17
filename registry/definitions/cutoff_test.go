package definitions

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const threeBlocks = `service { name = "a" }
services = [{ name = "b" }, { name = "c" }]
check { name = "d", ttl = "1s" }
`

func TestNoCutOfAFileThatIsWrittenInPlaceRemovesADefinition(t *testing.T) {
	dir, earlier := t.TempDir(), outlines{}
	path := filepath.Join(dir, "all.hcl")
	write(t, path, threeBlocks)
	before := loadAfter(dir, earlier).Items
	edited := strings.Replace(threeBlocks, `"a"`, `"a", port = 1`, 1)

	for end := range len(edited) - 1 {
		write(t, path, edited[:end])
		d := loadAfter(dir, earlier)
		for _, item := range before {
			if !d.MayStillDeclare(item) {
				t.Fatalf("%q removes %s", edited[:end], item.Key)
			}
		}
	}

	write(t, path, edited)
	if d := loadAfter(dir, earlier); ids(d) != "a b c d" || d.Problems != nil {
		t.Errorf("the whole file gives %q and %q", ids(d), d.Problems)
	}
}

func TestEditsThatNoCutExplainsTakeEffect(t *testing.T) {
	lines := strings.SplitAfter(threeBlocks, "\n")
	for name, tc := range map[string]struct {
		text, other, want string
		renamed           bool
	}{
		"renamed into place":      {text: lines[0], renamed: true, want: "a"},
		"a middle block is gone":  {text: lines[0] + lines[2], want: "a d"},
		"the last one is renamed": {text: strings.Replace(threeBlocks, `"d"`, `"e"`, 1), want: "a b c e"},
		"the last one has moved":  {text: lines[0] + lines[1], other: lines[2], want: "a b c d"},
		"nothing is declared":     {text: "services = []"},
	} {
		dir, earlier := t.TempDir(), outlines{}
		path := filepath.Join(dir, "all.hcl")
		write(t, path, threeBlocks)
		loadAfter(dir, earlier)
		if tc.renamed {
			write(t, path+".new", tc.text)
			must(t, os.Rename(path+".new", path))
		} else {
			write(t, path, tc.text)
		}
		if tc.other != "" {
			write(t, filepath.Join(dir, "other.hcl"), tc.other)
		}
		if d := loadAfter(dir, earlier); ids(d) != tc.want || d.Problems != nil {
			t.Errorf("%s: got %q and %q", name, ids(d), d.Problems)
		}
	}
}

func TestADefinitionMayHaveMovedToAFileThatCannotBeSearched(t *testing.T) {
	old := load(t, "a.hcl", `service { name = "web" }`).Items[0]
	if !load(t).MayStillDeclare(old) || !load(t, "README", "x").MayStillDeclare(old) ||
		!load(t, "b.hcl", "").MayStillDeclare(old) {
		t.Error("a directory without files, or with an empty one, removes it")
	}
	if load(t, "b.hcl", "services = []").MayStillDeclare(old) || load(t, "b.hcl", "check {").MayStillDeclare(old) {
		t.Error("a directory that shows its absence keeps it")
	}
}
