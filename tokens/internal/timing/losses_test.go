package timing

import (
	"testing"
	"time"
)

func TestTheGapGrowsUntilATokenLivesLong(t *testing.T) {
	var losses Losses
	for i, seconds := range []float64{0.5, 0.5, 0.5, 2, 4, 8, 16, 32, 60, 60} {
		losses.Died(time.Minute)
		if got := losses.Gap().Seconds(); got != seconds {
			t.Fatalf("after %d losses the gap is %v s, want %v", i+1, got, seconds)
		}
	}
	losses.Died(time.Hour)
	if got := losses.Gap(); got != MinGap {
		t.Fatalf("after a long life the gap is %s", got)
	}
}
