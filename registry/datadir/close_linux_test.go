package datadir

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"regkeep/registry"
)

// uses has each method that can fail, by name.
func uses(t *testing.T, m *Mirror) map[string]func() error {
	t.Helper()
	some, all := Selection{Units: []registry.Key{registry.ServiceKey("a")}}, func(*registry.Entry) bool { return true }
	_, log, err := m.Record(some, all)
	must(t, err)
	t.Cleanup(log.Close)
	return map[string]func() error{
		"Read":     func() error { _, err := m.Read(); return err },
		"ReadSome": func() error { _, err := m.ReadSome(some); return err },
		"Next":     func() error { _, err := log.Next(); return err },
		"Record": func() error {
			_, log, err := m.Record(some, all)
			if err == nil {
				log.Close()
			}
			return err
		},
	}
}

func TestAClosedMirrorFailsAndLeavesItsFormerDescriptorsAlone(t *testing.T) {
	m, catchUp := follow(t)
	put(t, m.Dir, "a", "web", catchUp)
	methods := uses(t, m)
	m.Close()

	// The kernel gives out the lowest free numbers, so these files get the mirror's.
	path, content := filepath.Join(t.TempDir(), "bystander"), strings.Repeat("x", 100)
	must(t, os.WriteFile(path, []byte(content), 0o600))
	var bystanders []*os.File
	for range 32 {
		f, err := os.OpenFile(path, os.O_RDWR, 0)
		must(t, err)
		bystanders = append(bystanders, f)
	}

	for name, use := range methods {
		if err := use(); !errors.Is(err, ErrClosed) {
			t.Errorf("%s returned %v", name, err)
		}
	}
	if _, other := m.TakeChanged(); !other {
		t.Error("TakeChanged says that nothing has changed, which it cannot know")
	}
	m.Close()

	for _, f := range bystanders {
		if got, err := io.ReadAll(f); string(got) != content || f.Close() != nil {
			t.Errorf("another's file was read, written or closed: got %q and %v", got, err)
		}
	}
}

func TestAMirrorMayBeClosedWhileItIsInUse(t *testing.T) {
	m, catchUp := follow(t)
	put(t, m.Dir, "a", "web", catchUp)
	var begun, running sync.WaitGroup
	for name, use := range uses(t, m) {
		begun.Add(1)
		running.Go(func() {
			err := use()
			begun.Done()
			for err == nil {
				m.TakeChanged()
				err = use()
			}
			if !errors.Is(err, ErrClosed) {
				t.Errorf("%s returned %v", name, err)
			}
		})
	}
	begun.Wait()
	running.Go(m.Close)
	running.Go(m.Close)
	running.Wait()
}
