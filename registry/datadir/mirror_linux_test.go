package datadir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"regkeep/registry"
	"regkeep/registry/datadir/internal/capture"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// put writes a service as the agent does; between is called before the rename.
func put(t *testing.T, d Dir, id, name string, between func()) {
	t.Helper()
	path := filepath.Join(d.Path, "services", "hash-of-"+id)
	must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	temp := path + "-" + name + ".tmp"
	must(t, os.WriteFile(temp, serviceFile(id, name), 0o600))
	between()
	must(t, os.Rename(temp, path))
}

// putUncaptured is a write for which the capture threads come too late.
func putUncaptured(t *testing.T, d Dir, id, name string) {
	t.Helper()
	temp := filepath.Join(d.Path, "unwatched")
	must(t, os.WriteFile(temp, serviceFile(id, name), 0o600))
	must(t, os.Rename(temp, filepath.Join(d.Path, "services", "hash-of-"+id)))
}

func serviceFile(id, name string) []byte {
	return fmt.Appendf(nil, `{"Service":{"ID":%q,"Service":%q}}`, id, name)
}

// opened counts the files of a folder that this process has open.
func opened(t *testing.T, folder string) (count int) {
	t.Helper()
	descriptors, err := filepath.Glob("/proc/self/fd/*")
	must(t, err)
	for _, fd := range descriptors {
		if target, _ := os.Readlink(fd); filepath.Dir(target) == folder {
			count++
		}
	}
	return count
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for giveUp := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(giveUp) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func follow(t *testing.T) (*Mirror, func()) {
	t.Helper()
	m, err := Dir{Path: t.TempDir()}.Follow(func() {})
	must(t, err)
	t.Cleanup(m.Close)
	return m, func() { _, err := m.Read(); must(t, err) }
}

func record(t *testing.T, m *Mirror) func() string {
	t.Helper()
	_, log, err := m.Record(Selection{}, func(*registry.Entry) bool { return true })
	must(t, err)
	t.Cleanup(log.Close)
	return func() string {
		events, err := log.Next()
		if err != nil {
			return err.Error()
		}
		var words []string
		for _, e := range events {
			switch {
			case e.Deleted:
				words = append(words, e.Key.ID+"=deleted")
			case e.Entry == nil:
				words = append(words, e.Key.ID+"=?")
			default:
				words = append(words, e.Key.ID+"="+e.Entry.Name)
			}
		}
		return strings.Join(words, " ")
	}
}

func TestEventLogHasEachWriteEvenIfReplaced(t *testing.T) {
	m, catchUp := follow(t)
	put(t, m.Dir, "a", "v0", catchUp)
	next := record(t, m)

	func() {
		m.mu.Lock() // the mirror is held up, and the capture threads must not be
		defer m.mu.Unlock()
		put(t, m.Dir, "a", "v1", func() {
			eventually(t, "v1 is captured", func() bool { return m.captured.Has("hash-of-a-v1.tmp") })
		})
		putUncaptured(t, m.Dir, "a", "v2")
		must(t, os.Remove(filepath.Join(m.Path, "services", "hash-of-a")))
		putUncaptured(t, m.Dir, "a", "v3")
	}()

	// v2 was gone before it could be opened, and must not be taken for v3.
	if got, want := next(), "a=v1 a=? a=deleted a=v3"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

// The agent did not make these writes, so the race guard must not be told of them.
func TestAFileThatAnotherProgramReplacesIsReadAgain(t *testing.T) {
	for name, replace := range map[string]func(m *Mirror, path string) error{
		"renamed in while the agent's rename is unread": func(_ *Mirror, path string) error {
			backup := filepath.Join(t.TempDir(), "backup")
			return errors.Join(os.WriteFile(backup, serviceFile("a", "restored"), 0o600), os.Rename(backup, path))
		},
		"written in place": func(m *Mirror, path string) error {
			m.drain()
			return os.WriteFile(path, serviceFile("a", "restored"), 0o600)
		},
	} {
		m, catchUp := follow(t)
		put(t, m.Dir, "a", "v0", catchUp)
		next := record(t, m)
		func() {
			m.mu.Lock()
			defer m.mu.Unlock()
			put(t, m.Dir, "a", "v1", func() {
				eventually(t, "v1 is captured", func() bool { return m.captured.Has("hash-of-a-v1.tmp") })
			})
			must(t, replace(m, filepath.Join(m.Path, "services", "hash-of-a")))
		}()

		contents, err := m.Read()
		must(t, err)
		if got := contents.Entries[registry.ServiceKey("a")].Name; got != "restored" {
			t.Errorf("%s: the mirror has %s", name, got)
		}
		if got, want := next(), "a=v1"; got != want {
			t.Errorf("%s: the log has %q, want %q", name, got, want)
		}
	}
}

func TestARemovalKeepsItsKeyIfTheFileWasToBeReadAgain(t *testing.T) {
	m, catchUp := follow(t)
	put(t, m.Dir, "a", "v0", catchUp)
	next := record(t, m)

	m.mu.Lock()
	m.replaced[fileID{registry.KindService, "hash-of-a"}] = true
	err := os.Remove(filepath.Join(m.Path, "services", "hash-of-a"))
	m.readReplaced()
	m.mu.Unlock()

	must(t, err)
	if got, want := next(), "a=deleted"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestOfTwoFilesWithOneIDTheAgentsOwnCountsAndTheOtherIsReported(t *testing.T) {
	key := registry.ServiceKey("web")
	own := fileNames(key)[1]
	for _, names := range [][]string{{own, own + ".bak"}, {"0-copy", own}, {own, "0-copy"}} {
		m, catchUp := follow(t)
		services := filepath.Join(m.Path, "services")
		must(t, os.Mkdir(services, 0o700))
		for _, name := range names {
			must(t, os.WriteFile(filepath.Join(services, name), serviceFile("web", name), 0o600))
			catchUp()
		}
		for _, read := range []func() (Contents, error){m.Read, m.Dir.Read} {
			got, err := read()
			must(t, err)
			if got.Entries[key].Name != own || len(got.Broken) != 1 || strings.Contains(got.Broken[0], "/"+own+":") {
				t.Errorf("of %q, %s counts, and %q is reported", names, got.Entries[key].Name, got.Broken)
			}
		}

		// The race guard would take a write for the owner's, and bring the service back.
		next := record(t, m)
		must(t, os.Remove(filepath.Join(services, own)))
		catchUp()
		if got, want := next(), "web=deleted"; got != want {
			t.Errorf("the log has %q, want %q", got, want)
		}
	}
}

func TestCapturedFilesAreClosed(t *testing.T) {
	m, err := Dir{Path: t.TempDir()}.Follow(func() {})
	must(t, err)
	services := filepath.Join(m.Path, "services")
	must(t, os.Mkdir(services, 0o700))
	_, err = m.Read()
	must(t, err)

	m.mu.Lock()
	for i := range 2 * capture.KeptByTrim { // never renamed, so never taken
		name := strconv.Itoa(i) + ".tmp"
		must(t, os.WriteFile(filepath.Join(services, name), nil, 0o600))
		eventually(t, name+" is captured", func() bool { return m.captured.Has(name) })
	}
	for i := range 500 { // more than the pipe holds
		must(t, os.WriteFile(filepath.Join(services, strconv.Itoa(i)+"-more.tmp"), nil, 0o600))
	}
	m.mu.Unlock()
	eventually(t, "few files stay open", func() bool {
		put(t, m.Dir, "a", "web", func() {})
		_, err := m.Read()
		return err == nil && opened(t, services) <= capture.KeptByTrim
	})

	m.Close()
	if left := opened(t, services); left > 0 {
		t.Errorf("%d files are still open", left)
	}
}

func TestNoRealTimeReachesTheThreads(t *testing.T) {
	m, err := Dir{Path: t.TempDir(), NoRealTime: true}.Follow(func() {})
	must(t, err)
	defer m.Close()
	if m.RealTime() {
		t.Error("the mirror has real-time priority")
	}
}

func TestMirrorFollowsADirectoryMadeAnew(t *testing.T) {
	m, catchUp := follow(t)
	put(t, m.Dir, "old", "web", catchUp)
	must(t, os.Mkdir(filepath.Join(m.Path, "serf"), 0o700))
	before := m.Identity()

	must(t, os.RemoveAll(m.Path))
	if _, err := m.Read(); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a missing directory must not read as empty: %v", err)
	}
	put(t, m.Dir, "new", "web", func() {})
	must(t, os.Mkdir(filepath.Join(m.Path, "services", "configs"), 0o700))
	must(t, os.WriteFile(filepath.Join(m.Path, "services", "cut"), []byte(`{"Token":"hunter2`), 0o600))

	contents, err := m.Read()
	must(t, err)
	if len(contents.Entries) != 1 || contents.Entries[registry.ServiceKey("new")] == nil {
		t.Errorf("got %v", contents.Entries)
	}
	if len(contents.Broken) != 1 || strings.Contains(contents.Broken[0], "hunter2") {
		t.Errorf("want one broken file and no token, got %q", contents.Broken)
	}
	if m.Identity().Replaces(before) {
		t.Error("the agent has not started anew yet")
	}
}

func TestOverflowIsReportedAndMended(t *testing.T) {
	m, catchUp := follow(t)
	put(t, m.Dir, "a", "v0", catchUp)
	next := record(t, m)
	setting, err := os.ReadFile("/proc/sys/fs/inotify/max_queued_events")
	must(t, err)
	queue, err := strconv.Atoi(strings.TrimSpace(string(setting)))
	must(t, err)

	m.mu.Lock()
	there, back := filepath.Join(m.Path, "services", "x.tmp"), filepath.Join(m.Path, "services", "y.tmp")
	must(t, os.WriteFile(there, nil, 0o600))
	for range queue/2 + 1 {
		must(t, os.Rename(there, back))
		there, back = back, there
	}
	put(t, m.Dir, "a", "unseen", func() {})
	m.mu.Unlock()

	if got := next(); got != ErrOverflow.Error() || m.Overflows() != 1 {
		t.Errorf("got %q and %d overflows", got, m.Overflows())
	}
	if contents, _ := m.Read(); contents.Entries[registry.ServiceKey("a")].Name != "unseen" {
		t.Error("the mirror missed the write")
	}
}

func TestOtherNamespacesAreLeftOut(t *testing.T) {
	d := Dir{Path: t.TempDir(), Namespace: "Team"}
	put(t, d, "default", "web", func() {})
	must(t, os.WriteFile(filepath.Join(d.Path, "services", "b"), []byte(`{"Service":{"ID":"ours","Namespace":"team"}}`), 0o600))
	if contents, err := d.Read(); err != nil || len(contents.Entries) != 1 || contents.Entries[registry.ServiceKey("ours")] == nil {
		t.Errorf("got %v, %v", contents.Entries, err)
	}
}
