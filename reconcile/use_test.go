package reconcile_test

import (
	"testing"
	"time"

	"regkeep/reconcile"
	"regkeep/tokens/secret"
)

func TestAFullSyncFromBeforeATokenWasReplacedDoesNotFreeIt(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		controller, old := reconcile.New(r.options), secret.New("token-0").Fingerprint()
		defer controller.Close()
		controller.Step(r.t.Context(), r.input())
		time.Sleep(time.Second) // the first sync may not have the catalog
		controller.Step(r.t.Context(), r.input())
		r.rotate("token-1")
		// The next full sync waits for the gap after the last.
		for _, want := range []reconcile.Verdict{reconcile.Unconfirmed, reconcile.Free} {
			report := controller.Step(r.t.Context(), r.input())
			if got := report.Use(old).Verdict(true); got != want || !report.Complete {
				t.Errorf("the verdict is %d, want %d: %+v", got, want, report)
			}
			time.Sleep(time.Second)
		}
	})
}
