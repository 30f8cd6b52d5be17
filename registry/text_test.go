package registry

import (
	"os/exec"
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

func TestAShellReadsAShownWordAsTheTextItself(t *testing.T) {
	for _, text := range []string{"web-1", "it's $HOME", "tab\there", "\x1b[2J it's \\n", "line\nend"} {
		shown := Escape(ShellWord(text))
		if got, err := exec.CommandContext(t.Context(), "bash", "-c", "printf %s "+shown).Output(); err != nil || string(got) != text {
			t.Errorf("%q is shown as %s, which bash reads as %q: %v", text, shown, got, err)
		}
	}
}
