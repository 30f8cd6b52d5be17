package integration

import "testing"

// This test does not run beside others, so its file sorts before any that calls startEarly. For a user
// who may not have real-time priority, a busy machine can make the guard too late to read a write.
func TestPromise4OwnerWins(t *testing.T) {
	r := newRaceRig(t, "")
	var repaired, wrong int
	for i := range *races {
		raced, err := r.run(i, true)
		if raced {
			repaired++
		}
		if err != nil {
			wrong++
			t.Error(err)
		}
	}
	t.Logf("the owner's word stood in %d of %d races; in %d the owner wrote while the guard watched",
		*races-wrong, *races, repaired)
	if repaired == 0 {
		t.Error("no race was close enough to test the guard")
	}
}
