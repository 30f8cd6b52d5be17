package main

import (
	"encoding/json"
	"strings"
	"testing"

	"regkeep/registry"
)

func TestJSONIsSafeForATerminalAndReadsBackTheSame(t *testing.T) {
	const id = "é\x1b\x7f\u009b\u202e\U000e0001"
	var out strings.Builder
	var back string
	if err := printJSON(&out, id); err != nil || json.Unmarshal([]byte(out.String()), &back) != nil || back != id {
		t.Fatalf("%s reads back as %q: %v", out.String(), back, err)
	}
	if text := strings.TrimSpace(out.String()); registry.Escape(text) != text {
		t.Errorf("%q holds characters that a terminal acts on", text)
	}
}

func TestACommandToPasteIsNeverShortened(t *testing.T) {
	var out strings.Builder
	p, command := newPrinter(&out), "regkeep cleanup"+strings.Repeat(" -exclude web", 1000)
	p.command(command)
	if err := p.flush(); err != nil || strings.TrimSpace(out.String()) != command {
		t.Errorf("got %q, %v", out.String(), err)
	}
}

func TestACommandInASentenceStaysOnOneLine(t *testing.T) {
	const command = `regkeep cleanup -dead-nodes -node 'it'\''s worker 2;x' -apply`
	for padding := range screenWidth / 2 {
		var out strings.Builder
		p := newPrinter(&out)
		p.next(4, strings.Repeat("a ", padding)+command)
		if err := p.flush(); err != nil || !strings.Contains(out.String(), command) {
			t.Fatalf("%v: %s", err, &out)
		}
	}
}
