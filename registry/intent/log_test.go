package intent

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"regkeep/registry"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) *Log {
	t.Helper()
	l, err := Open(dir)
	must(t, err)
	t.Cleanup(func() { must(t, l.Close()) })
	return l
}

func read(t *testing.T, dir string) []byte {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(dir, fileName))
	must(t, err)
	return content
}

func filled(t *testing.T, events int) string {
	t.Helper()
	dir := t.TempDir()
	l := open(t, dir)
	must(t, l.Bind("node@dc1"))
	for i := range events {
		l.Append(Event{Action: "move", ID: strconv.Itoa(i)})
		l.Entries.Put(registry.ServiceKey(strconv.Itoa(i%50)), Record{Definition: []byte(`{"Service":{}}`), Token: "f"})
		if i%4000 == 0 {
			must(t, l.Flush())
		}
	}
	must(t, l.Close())
	return dir
}

func TestHistoryIsBounded(t *testing.T) {
	events, err := ReadHistory(filled(t, maxEvents+7), 2*maxEvents)
	if err != nil || len(events) != maxEvents || events[0].ID != "7" {
		t.Errorf("got %d events, %v", len(events), err)
	}
}

func TestOnlyNewsIsWritten(t *testing.T) {
	dir := filled(t, 3)
	before := read(t, dir)
	l := open(t, dir)
	must(t, l.Bind("node@dc1"))
	l.Entries.Expire(registry.ServiceKey("0"))
	l.Entries.Delete(registry.ServiceKey("absent"))
	must(t, l.Flush())
	if !bytes.Equal(before, read(t, dir)) {
		t.Error("the file changed")
	}

	l.Held.Put("f", time.Now())
	must(t, l.Close())
	if entries := open(t, dir).Entries.All(); len(entries) != 2 {
		t.Errorf("the expiry did not go along with the next write: %v", entries)
	}
}

// Whatever is done to the file, Open gives a log that works, and keeps the damaged file.
func TestDamageIsSurvived(t *testing.T) {
	whole := read(t, filled(t, 300))
	random := rand.New(rand.NewPCG(3, 4))
	asides := 0
	for i := range 60 {
		damaged := bytes.Clone(whole)
		if page := os.Getpagesize(); i%3 == 0 {
			damaged = damaged[:1+random.IntN(len(damaged)/2)]
		} else {
			at := random.IntN(len(damaged)/page/2) * page
			copy(damaged[at:at+page], bytes.Repeat([]byte{byte(i%2) * 0xa5}, page))
		}
		dir := t.TempDir()
		must(t, os.WriteFile(filepath.Join(dir, fileName), damaged, 0o600))

		l := open(t, dir)
		l.Append(Event{Action: "after"})
		must(t, l.Close())

		if events, err := ReadHistory(dir, 1); err != nil || events[0].Action != "after" {
			t.Fatalf("case %d: %v, %v", i, events, err)
		}
		kept, _ := filepath.Glob(filepath.Join(dir, "*.damaged-*"))
		asides += len(kept)
	}
	if asides < 20 {
		t.Errorf("only %d files were set aside", asides)
	}
}

func TestAFailureToReadIsNotDamage(t *testing.T) {
	dir := t.TempDir()
	must(t, os.Symlink(fileName, filepath.Join(dir, fileName)))
	l, err := Open(dir)
	must(t, err)
	l.Append(Event{Action: "after"})
	if err := l.Close(); !errors.Is(err, syscall.ELOOP) {
		t.Errorf("want the system's error, got %v", err)
	}
	if files, _ := os.ReadDir(dir); len(files) != 1 || files[0].Name() != fileName {
		t.Errorf("the file was moved: %v", files)
	}
}

func TestAFileThatChangesUnderAnOpenLogIsWrittenAnew(t *testing.T) {
	other := filepath.Join(filled(t, 1), fileName)
	for name, c := range map[string]struct {
		damage func(path string) error
		// unseen has the damage happen after the log has looked at the file, and before it writes.
		unseen, keepsHistory bool
	}{
		"emptied":          {damage: func(path string) error { return os.Truncate(path, 0) }},
		"emptied unseen":   {damage: func(path string) error { return os.Truncate(path, 0) }, unseen: true},
		"cut short unseen": {damage: func(path string) error { return os.Truncate(path, 8192) }, unseen: true},
		"overwritten":      {damage: func(path string) error { return os.WriteFile(path, []byte("text"), 0o600) }},
		"deleted":          {damage: os.Remove, keepsHistory: true},
		"replaced":         {damage: func(path string) error { return os.Rename(other, path) }, keepsHistory: true},
		"directory removed": {
			damage: func(path string) error { return os.RemoveAll(filepath.Dir(path)) }, keepsHistory: true,
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := filled(t, 300)
			lock, err := Lock(dir)
			must(t, err)
			defer lock.Close()
			l := open(t, dir)
			l.WriteOnlyIf(lock.Hold)
			must(t, l.Mend())
			if !l.LastRewrite().At.IsZero() {
				t.Fatal("a whole file was written anew")
			}

			must(t, c.damage(l.path))
			if c.unseen {
				l.written, err = os.Stat(l.path)
				must(t, err)
				l.Append(Event{Action: "after"})
				must(t, l.Flush())
			}
			_, err = l.History(1)
			must(t, errors.Join(err, l.Mend()))

			// A copy is what a kill would leave.
			killed := t.TempDir()
			must(t, os.WriteFile(filepath.Join(killed, fileName), read(t, dir), 0o600))
			next := open(t, killed)
			if len(next.Entries.All()) != 50 || next.Owner() != l.Owner() || l.LastRewrite().At.IsZero() {
				t.Errorf("%d entries of %+v are left, after %+v", len(next.Entries.All()), next.Owner(), l.LastRewrite())
			}
			if events, err := next.History(maxEvents); err != nil || len(events) > 300 != c.keepsHistory {
				t.Errorf("%d events are left: %v", len(events), err)
			}
		})
	}
}

func TestALogLeavesAnotherDaemonsDirectoryAlone(t *testing.T) {
	dir := filled(t, 3)
	lock, err := Lock(dir)
	must(t, err)
	defer lock.Close()
	l := open(t, dir)
	l.WriteOnlyIf(lock.Hold)

	must(t, os.Remove(filepath.Join(dir, lockName)))
	if _, err := Lock(dir); !errors.Is(err, ErrLocked) {
		t.Errorf("without the lock's file: %v", err)
	}

	must(t, os.RemoveAll(dir))
	second, err := Lock(dir)
	must(t, err)
	must(t, os.WriteFile(filepath.Join(dir, fileName), []byte("theirs"), 0o600))
	if err := l.Mend(); !errors.Is(err, ErrLocked) || string(read(t, dir)) != "theirs" {
		t.Errorf("beside a second daemon: %v", err)
	}
	must(t, second.Close())
	must(t, l.Mend())
}
