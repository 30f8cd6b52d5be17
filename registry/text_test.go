package registry

import (
	"strings"
	"testing"
	"unicode/utf8"
)

func TestOneLineKeepsBothEndsOfAMessage(t *testing.T) {
	for _, id := range []string{"web", "a\nb\x1b", strings.Repeat("é", 100_000), strings.Repeat("a \n", 100_000), strings.Repeat("\x80", 100_000)} {
		got := OneLine("service " + id + " is stranded; adopt it")
		if !strings.HasPrefix(got, "service ") || !strings.HasSuffix(got, " is stranded; adopt it") ||
			len(got) > maxLine || strings.ContainsAny(got, "\n\x1b") || !utf8.ValidString(got) {
			t.Errorf("an ID of %d bytes gives %q", len(id), got)
		}
	}
	if id := "_nomad-task-" + strings.Repeat("x", 250); OneLine(id) != id {
		t.Errorf("a long ID of Nomad's gives %q", OneLine(id))
	}
}
