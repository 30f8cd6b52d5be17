package queue

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"regkeep/registry"
)

func takeAll(w *Work) (ids []string) {
	for w.Len() > 0 {
		ids = append(ids, w.Take().ID)
	}
	return ids
}

func TestWorkGoesByClassThenByTheAgeOfTheToken(t *testing.T) {
	var w Work
	now := time.Now()
	w.Set(registry.ServiceKey("newer"), Priority{OldToken, now})
	w.Set(registry.ServiceKey("older"), Priority{OldToken, now.Add(-time.Hour)})
	w.Set(registry.ServiceKey("removed"), Priority{Drift, now})
	w.Set(registry.ServiceKey("dead"), Priority{DeadToken, now})
	w.Set(registry.ServiceKey("drift"), Priority{OldToken, now})
	w.Set(registry.ServiceKey("drift"), Priority{Drift, now})
	w.Remove(registry.ServiceKey("removed"))
	if got := takeAll(&w); !slices.Equal(got, []string{"drift", "dead", "older", "newer"}) {
		t.Errorf("got %v", got)
	}
}

func TestAStreamOfDriftStarvesNoOtherUnit(t *testing.T) {
	var w Work
	routine := registry.ServiceKey("routine")
	for i := range fairTurn {
		w.Set(routine, Priority{Class: OldToken}) // a new plan does not send it to the back
		w.Set(registry.ServiceKey(fmt.Sprint("drift-", i)), Priority{Class: Drift})
		if w.Take() == routine {
			return
		}
	}
	t.Errorf("it was not among the first %d", fairTurn)
}

func TestTimersGiveEachUnitOnceAtItsLastTime(t *testing.T) {
	var timers Timers
	now := time.Now()
	a, b, c := registry.ServiceKey("a"), registry.ServiceKey("b"), registry.CheckKey("a")
	timers.Set(a, now)
	timers.Set(b, now)
	timers.Set(c, now)
	timers.Set(a, now.Add(time.Second))
	timers.Set(b, time.Time{})
	if due := timers.TakeDue(now); !slices.Equal(due, []registry.Key{c}) || !timers.Next().Equal(now.Add(time.Second)) {
		t.Errorf("due are %v, and the next at %s", due, timers.Next())
	}
}
