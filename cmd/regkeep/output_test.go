package main

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestJSONIsSafeForATerminalAndReadsBackTheSame(t *testing.T) {
	const id = "é\x1b\x7f\u009b\u202e\U000e0001"
	var out strings.Builder
	var back string
	if err := printJSON(&out, id); err != nil || json.Unmarshal([]byte(out.String()), &back) != nil || back != id {
		t.Fatalf("%s reads back as %q: %v", out.String(), back, err)
	}
	if text := strings.TrimSpace(out.String()); plain(text) != text {
		t.Errorf("%q holds characters that a terminal acts on", text)
	}
}
