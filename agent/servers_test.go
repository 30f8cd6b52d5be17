package agent

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"regkeep/tokens/problem"
)

// leaderless has no leader between two times.
type leaderless struct {
	from, until time.Time
	asked       atomic.Int32
}

func (l *leaderless) ServerOutage(context.Context) error {
	l.asked.Add(1)
	if now := time.Now(); !now.Before(l.from) && now.Before(l.until) {
		return errors.New("no leader")
	}
	return nil
}

func TestAnOutageOfTheServersIsReportedWhileAStepIsHeldUp(t *testing.T) {
	for name, c := range map[string]struct {
		from, until time.Duration
		reported    bool
	}{
		"a lost quorum":             {0, time.Minute, true},
		"one that shows only later": {5 * time.Second, time.Minute, true},
		"an election":               {0, 5 * time.Second, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				servers := &leaderless{from: time.Now().Add(c.from), until: time.Now().Add(c.until)}
				var w serverWatch
				defer w.watch(t.Context(), servers)()
				w.stepBegins()
				reported := false
				for range 14 {
					<-time.After(time.Second)
					problems := w.addTo([]problem.Problem{{Code: problem.ConsulAgent}})
					reported = reported || len(problems) == 1 && problems[0].Code == problem.ConsulServers
				}
				if reported != c.reported {
					t.Errorf("reported within 14 s: %t", reported)
				}
				w.stepEnds(false)
				<-time.After(c.until + 5*time.Second)
				if problems := w.addTo(nil); len(problems) > 0 {
					t.Errorf("with a leader again: %v", problems)
				}
			})
		})
	}
}

func TestTheServersAreAskedOnlyWithAReason(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		servers := &leaderless{until: time.Now().Add(2 * time.Hour)}
		var w serverWatch
		defer w.watch(t.Context(), servers)()
		for range 1000 {
			w.stepBegins()
			<-time.After(time.Second)
			w.stepEnds(false)
			w.explain(t.Context(), servers, nil)
			<-time.After(2 * time.Second)
		}
		if asked := servers.asked.Load(); asked > 0 {
			t.Errorf("at rest they were asked %d times", asked)
		}
		if got := w.explain(t.Context(), servers, []problem.Problem{{Code: problem.ConsulAgent}}); got[0].Code != problem.ConsulServers {
			t.Errorf("the agent is blamed: %v", got)
		}
		w.stepEnds(true)
		<-time.After(10 * time.Second)
		if len(w.addTo(nil)) == 0 {
			t.Error("new drift did not lead to the outage")
		}
	})
}
