package datadir

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
)

func TestFindTakesOnlyTheAgentsDirectory(t *testing.T) {
	withID := func(id string) string {
		path := t.TempDir()
		if err := os.WriteFile(filepath.Join(path, "node-id"), []byte(id), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	named, mounted, foreign, unreadable := withID("ours"), withID("ours"), withID("theirs"), withID("ours")
	open := func(dir Dir) error {
		switch dir.Path {
		case foreign:
			t.Error("another agent's directory was opened")
		case unreadable:
			return fs.ErrPermission
		}
		return nil
	}
	for _, c := range []struct {
		name, given, agents, want string
		err                       error
	}{
		{"none given", "", named, named, nil},
		{"another mount", mounted, named, mounted, nil},
		{"another agent's", foreign, named, named, ErrForeign},
		{"another agent's, and ours unreadable", foreign, unreadable, "", ErrForeign},
		{"unreadable", "", unreadable, "", fs.ErrPermission},
		{"an agent with -dev", "", "", "", ErrNone},
	} {
		found, err := Dir{Path: c.given, Namespace: "team"}.Find("ours", c.agents, open)
		if found.Path != c.want || !errors.Is(err, c.err) || c.want != "" && found.Namespace != "team" {
			t.Errorf("%s: got %+v and %v, want %q and %v", c.name, found, err, c.want, c.err)
		}
	}
}
