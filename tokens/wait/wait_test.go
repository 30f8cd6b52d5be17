package wait

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestSleepEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		start := time.Now()
		if !Sleep(ctx, time.Second) || time.Since(start) != time.Second {
			t.Errorf("a whole sleep ended after %v", time.Since(start))
		}
		if Sleep(ctx, time.Hour) || time.Since(start) != time.Minute {
			t.Errorf("a cut sleep ended after %v", time.Since(start))
		}
	})
}

func TestOutliveEndsAGraceAfterItsParent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		parent, cancelParent := context.WithTimeout(t.Context(), time.Minute)
		defer cancelParent()
		start := time.Now()
		ctx, cancel := Outlive(parent, time.Second)
		defer cancel()
		<-ctx.Done()
		if time.Since(start) != time.Minute+time.Second {
			t.Errorf("ended after %v", time.Since(start))
		}
	})
}
