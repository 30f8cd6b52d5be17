package main

import (
	"strings"
	"testing"

	"regkeep/reconcile/orphan"
)

func TestTheApplyCommandShowsNoPartOfAPassword(t *testing.T) {
	for given, want := range map[string]string{
		"http://bob:p@ssw0rd@host:8500": "http://USER:PASSWORD@host:8500",
		"http://bob:a:b=c@host:8500/v":  "http://USER:PASSWORD@host:8500/v",
		"bob:secret@host:8500":          "USER:PASSWORD@host:8500",
		"https://host:8501":             "https://host:8501",
	} {
		if got := applyCommand([]string{"cleanup", "-consul-addr", given}); got != "regkeep cleanup -consul-addr "+want+" -apply" {
			t.Errorf("%s: got %s", given, got)
		}
	}
}

func TestCleanupOffersAnUndoOnlyOfWhatItRemoved(t *testing.T) {
	for _, result := range []orphan.Result{orphan.Removed, orphan.Kept, orphan.Capped, orphan.Failed} {
		var out strings.Builder
		orphans := []*orphan.Orphan{{ServiceID: "web", Result: result}}
		found := orphan.Findings{Nodes: 1, Orphans: orphans, UndoFile: "saved.json"}
		p := newPrinter(&out)
		printFindings(p, found, true, nil)
		if err := p.flush(); err != nil {
			t.Fatal(err)
		}
		if strings.Contains(out.String(), "regkeep undo") != (result == orphan.Removed) {
			t.Errorf("for an orphan that is %s, it prints:\n%s", result, &out)
		}
	}
}
