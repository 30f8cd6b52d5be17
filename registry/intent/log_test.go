package intent

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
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
	if _, err := Open(dir); err == nil {
		t.Error("want the system's error")
	}
	if files, _ := os.ReadDir(dir); len(files) != 1 || files[0].Name() != fileName {
		t.Errorf("the file was moved: %v", files)
	}
}
