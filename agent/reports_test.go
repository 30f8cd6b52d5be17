package agent

import (
	"testing"
	"time"
)

func TestAnOldReportIsAProblem(t *testing.T) {
	now := time.Now()
	for age, want := range map[time.Duration]int{15 * time.Second: 0, 2 * time.Minute: 1} {
		if got := (lastReport{at: now.Add(-age)}).stalled(now); len(got) != want {
			t.Errorf("a report that is %s old gives %v", age, got)
		}
	}
}
