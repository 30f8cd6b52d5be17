package textfile

import (
	"errors"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"
)

func TestReloader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "file")
		set := func(content string) { write(t, path, content) }
		load := func() (string, error) {
			text, err := Read(path, 100)
			if string(text) == "bad" {
				return "", errors.New("bad")
			}
			return string(text), err
		}
		r := Reloader[string]{MaxAge: time.Second}
		for _, step := range []struct {
			name           string
			do             func()
			value          string
			loaded, failed bool
		}{
			{"missing", func() {}, "", false, true},
			{"created", func() { set("a") }, "a", true, false},
			{"unchanged", func() {}, "a", false, false},
			{"another size", func() { set("bb") }, "bb", true, false},
			{"after MaxAge", func() { time.Sleep(time.Second) }, "bb", true, false},
			{"bad", func() { set("bad") }, "bb", false, true},
			{"still bad", func() {}, "bb", false, true},
			{"mended at the same size", func() { set("ddd") }, "ddd", true, false},
		} {
			step.do()
			loaded, err := r.Refresh([]string{path}, load)
			if r.Value() != step.value || loaded != step.loaded || (err != nil) != step.failed {
				t.Fatalf("%s: value %q, loaded %v, error %v", step.name, r.Value(), loaded, err)
			}
		}
	})
}
