package definitions

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"regkeep/registry"
)

type watching struct {
	t       *testing.T
	root    string
	results chan *registry.Declarations
}

func newWatching(t *testing.T) *watching {
	t.Parallel()
	return &watching{t, t.TempDir(), make(chan *registry.Declarations, 100)}
}

func (w *watching) path(name string) string { return filepath.Join(w.root, name) }

func (w *watching) start() {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		Watch(ctx, w.path("dir"), func(d *registry.Declarations) { w.results <- d })
	}()
	w.t.Cleanup(func() { cancel(); <-done })
}

func (w *watching) declare(name, id string) {
	write(w.t, w.path(name), fmt.Sprintf("service { name = %q }", id))
}

func (w *watching) link(name, target string) {
	must(w.t, os.Symlink(target, w.path(name+".new")))
	must(w.t, os.Rename(w.path(name+".new"), w.path(name)))
}

// expect waits for the IDs, or for "unreadable". It gives up before a reading without a change could help.
func (w *watching) expect(want string) {
	w.t.Helper()
	got, timeout := "nothing", time.After(10*poll)
	for got != want {
		select {
		case d := <-w.results:
			got = ids(d)
			if d.Unreadable {
				got = "unreadable"
			}
		case <-timeout:
			w.t.Fatalf("got %q, want %q", got, want)
		}
	}
}

func TestWatchFollowsFilesAndTheDirectory(t *testing.T) {
	w := newWatching(t)
	w.start()
	w.expect("unreadable")
	w.declare("dir/a.hcl", "one")
	w.expect("one")
	w.declare("dir/a.hcl", "two")
	w.expect("two")
	must(t, os.Rename(w.path("dir/a.hcl"), w.path("dir/a.off")))
	w.expect("")
	must(t, os.RemoveAll(w.path("dir")))
	w.expect("unreadable")
	w.declare("dir/b.hcl", "three")
	w.expect("three")
	w.declare("dir/b.hcl", "four")
	w.expect("four")
}

func TestWatchFollowsLinks(t *testing.T) {
	w := newWatching(t)
	w.declare("first/..1/a.hcl", "one")
	w.declare("first/..2/a.hcl", "two")
	w.link("first/..data", "..1")
	w.link("first/a.hcl", "..data/a.hcl")
	w.link("dir", "first")
	w.start()
	w.expect("one")
	w.link("first/..data", "..2")
	w.expect("two")

	w.declare("outside/b.hcl", "three")
	must(t, os.Mkdir(w.path("second"), 0o700))
	w.link("second/b.hcl", "../outside/b.hcl")
	w.link("dir", "second")
	w.expect("three")
	w.declare("outside/b.hcl", "four")
	w.expect("four")
}

func TestWatchReportsOnlyDifferences(t *testing.T) {
	w := newWatching(t)
	w.declare("dir/a.hcl", "one")
	w.start()
	w.expect("one")
	write(t, w.path("dir/a.tmp"), "# the same\nservices = [{ Name = \"one\" }]")
	must(t, os.Rename(w.path("dir/a.tmp"), w.path("dir/a.hcl")))
	select {
	case d := <-w.results:
		t.Errorf("got %+v", d)
	case <-time.After(2 * poll):
	}
}
