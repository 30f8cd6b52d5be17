package main

import (
	"strings"
	"testing"

	"regkeep/reconcile"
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
	for _, result := range []reconcile.Result{reconcile.Removed, reconcile.Kept, reconcile.Capped, reconcile.Failed} {
		var out strings.Builder
		orphans := []*reconcile.Orphan{{ServiceID: "web", Result: result}}
		found := reconcile.Findings{Nodes: 1, Orphans: orphans, UndoFile: "saved.json"}
		if err := printFindings(newPrinter(&out), found, true, nil); err != nil {
			t.Fatal(err)
		}
		if strings.Contains(out.String(), "regkeep undo") != (result == reconcile.Removed) {
			t.Errorf("for an orphan that is %s, it prints:\n%s", result, &out)
		}
	}
}
