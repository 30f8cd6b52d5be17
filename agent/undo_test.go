package agent

import (
	"testing"
	"time"

	"regkeep/agent/control"
	"regkeep/reconcile/undo"
)

// plantOrphan writes a service to the catalog alone.
func (n *node) plantOrphan(id string) {
	n.put("owner", "/v1/catalog/register", `{"Service":{"ID":"`+id+`","Service":"web","Port":80}}`)
}

func (n *node) inCatalog(id string) bool { return n.Entries()["service/"+id].InCatalog != "" }

func TestADeleteIsUndoneAndNotMadeAgain(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.plantOrphan("left")
		time.Sleep(2 * time.Minute)
		if deletes := r.daemon.Deletes(); r.inCatalog("left") || len(deletes) != 1 || deletes[0].ServiceID != "left" {
			t.Fatalf("the deletes are %+v, and the node has %v", deletes, r.Entries())
		}
		_, err := r.daemon.Undo(r.within(time.Minute), control.UndoOptions{ID: "other"})
		r.wantError(err, `no record of deleting "other"`)

		for _, want := range []undo.Result{undo.InCatalog, undo.Exists} {
			outcome, err := r.daemon.Undo(r.within(time.Minute), control.UndoOptions{ID: "left"})
			time.Sleep(2 * time.Minute)
			if err != nil || outcome.Result != want || !r.inCatalog("left") {
				t.Errorf("got %+v and %v, want %s; the node has %v", outcome, err, want, r.Entries())
			}
		}
	})
}
