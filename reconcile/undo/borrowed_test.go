package undo

import (
	"errors"
	"testing"

	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/registry/rights"
)

func TestWithoutTheDaemonTheRefusalIsThatTheTokenIsBorrowed(t *testing.T) {
	d := intent.Deleted{Node: "n", ServiceID: "web", Files: []intent.DeletedFile{fileOn("theirs", plain)}}
	got, err := Undo{To: "team"}.placeFor(t.Context(), d, unitOf(d, true), registry.NewView(nil, nil))
	if err != nil || got.atAgent || !errors.Is(got.refusal, rights.ErrBorrowed) {
		t.Errorf("got %+v and %v", got, err)
	}
}
