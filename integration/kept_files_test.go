package integration

import (
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestEachKeptFileIsPutRightAgain(t *testing.T) {
	t.Parallel()
	n := newNamedNode(t)
	n.useTokensFile()
	n.addAgentTokens(time.Hour)
	n.addTeam("red", time.Hour, fmt.Sprintf("on_rotate = %q", "echo ran >> "+n.Path("runs")))
	d := n.start()
	n.dropStaticToken(d)
	n.sink(d, "red")
	d.WaitEvent("on-rotate", "red")
	want := map[string]string{}
	for _, path := range []string{n.Path("red.sink"), n.tokensFile()} {
		want[path] = n.ReadFile(path)
	}

	for name, harm := range map[string]func(path string) error{
		"deleted":       os.Remove,
		"made readable": func(path string) error { return os.Chmod(path, 0o644) },
		"cut off":       func(path string) error { return os.Truncate(path, 9) },
	} {
		for path := range want {
			if err := harm(path); err != nil {
				t.Fatal(err)
			}
		}
		cluster.Eventually(t, "the files that were "+name+" are right", func() error {
			for path, text := range want {
				info, err := os.Stat(path)
				if err != nil || info.Mode().Perm() != 0o600 || n.ReadFile(path) != text {
					return errors.Join(errors.New(path+" is not"), err)
				}
			}
			return nil
		})
	}
	if runs := n.ReadFile(n.Path("runs")); runs != "ran\n" {
		t.Errorf("on_rotate wrote %q, want one run", runs)
	}

	t.Log("a sink that cannot be put right is reported")
	cluster.Eventually(t, "a directory is in the sink's place", func() error {
		return errors.Join(os.RemoveAll(n.Path("red.sink")), os.Mkdir(n.Path("red.sink"), 0o700))
	})
	d.WaitProblem("token-sink")
	if err := os.Remove(n.Path("red.sink")); err != nil {
		t.Fatal(err)
	}
	n.sink(d, "red")
	d.WaitHealthy()
}
