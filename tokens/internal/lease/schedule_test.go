package lease

import (
	"testing"
	"time"
)

func TestSchedule(t *testing.T) {
	start := time.Unix(1e9, 0)
	at := func(minutes int) time.Time { return start.Add(time.Duration(minutes) * time.Minute) }
	term := func(minutes int, renewable bool) Term {
		return NewTerm(start, time.Duration(minutes)*time.Minute, renewable, 0)
	}
	final, renewable := Lease{Parent: "a", Term: term(100, false)}, Lease{Parent: "a", Term: term(100, true)}
	var never time.Time

	for name, c := range map[string]struct {
		schedule       Schedule
		cause          Cause
		next, forecast time.Time
	}{
		"a lease at its maximum TTL": {Schedule{Current: final}, RunningOut, at(60), at(60)},
		"a renewable lease":          {Schedule{Current: renewable}, RunningOut, at(60), never},
		"a lease without end":        {Schedule{Current: Lease{Term: term(0, false)}}, Never, never, never},
		"a short interval":           {Schedule{Current: final, Every: 10 * time.Minute}, Interval, at(9), at(9)},
		"a long interval":            {Schedule{Current: renewable, Every: 1000 * time.Minute}, RunningOut, at(60), at(900)},
		"another source":             {Schedule{Current: final, SourceChanged: true}, SourceChanged, start, start},
		"a new login":                {Schedule{Current: final, Parent: Parent{ID: "b", Term: Term{Start: at(5)}}}, NewLogin, at(5), at(5)},
		"a parent that ends first":   {Schedule{Current: final, Parent: Parent{ID: "a", Term: term(50, false)}}, Never, never, never},
		"a parent that is replaced":  {Schedule{Current: final, Parent: Parent{ID: "a", Term: term(50, false), Replaced: true}}, Never, never, at(30)},
	} {
		next, cause := c.schedule.Next()
		if forecast := c.schedule.Forecast(); !next.Equal(c.next) || cause != c.cause || !forecast.Equal(c.forecast) {
			t.Errorf("%s: next %v for cause %d, forecast %v", name, next, cause, forecast)
		}
	}
}
