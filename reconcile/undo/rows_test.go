package undo

import (
	"encoding/json"
	"errors"
	"testing"

	"regkeep/registry/intent"
)

func TestARecordThatNamesACheckWithoutItsRowIsRefused(t *testing.T) {
	d := intent.Deleted{Node: "n", ServiceID: "web", Row: json.RawMessage(`{"ID":"web","Service":"web"}`)}
	if _, err := rowsOf(d); err != nil {
		t.Fatalf("the record of the service alone: %v", err)
	}
	d.CheckID = "web-alive"
	if _, err := rowsOf(d); !errors.Is(err, errDamaged) {
		t.Errorf("got %v, want %v", err, errDamaged)
	}
}
