package task

import (
	"maps"
	"slices"
	"time"

	"regkeep/tokens/problem"
)

const (
	// A write that has been needed fightAfter times, each within fightWindow of the
	// last, is being undone by something else.
	fightAfter  = 3
	fightWindow = 10 * time.Minute
	// A fight is over when it has been quiet for twice its last gap, and at least this long.
	fightQuiet = 30 * time.Second
)

// fight is a run of writes of one row or declaration, each of which Consul accepted.
type fight struct {
	count int
	last  time.Time
	gap   time.Duration
}

// Fights has the writes that something else undoes.
type Fights map[Task]fight

// On reports whether a task is being undone again and again.
func (f Fights) On(t Task, now time.Time) bool {
	run := f[t]
	return run.count >= fightAfter && now.Sub(run.last) < max(fightQuiet, 2*run.gap)
}

// Note records a write that no token and no outage explains.
func (f Fights) Note(t Task, now time.Time) {
	last := f[t]
	if now.Sub(last.last) > fightWindow {
		last = fight{last: now}
	}
	f[t] = fight{count: last.count + 1, last: now, gap: now.Sub(last.last)}
}

// Expire forgets the runs that have ended.
func (f Fights) Expire(now time.Time) {
	maps.DeleteFunc(f, func(t Task, run fight) bool { return now.Sub(run.last) > fightWindow && !f.On(t, now) })
}

// Problems reports the fights that are on, by the first of them.
func (f Fights) Problems(now time.Time) []problem.Problem {
	var on []Task
	for t := range f {
		if f.On(t, now) {
			on = append(on, t)
		}
	}
	if len(on) == 0 {
		return nil
	}
	t := slices.MinFunc(on, func(a, b Task) int { return a.Key.Compare(b.Key) })
	where := "changes or deletes its catalog row"
	if t.Action == Register {
		where = "deregisters it at the agent"
	}
	return []problem.Problem{problem.New(problem.Fight,
		"%s (%d in all) was put back %d times, and something still %s; find and stop that, or -exclude the entry", t.Key, len(on), f[t].count, where)}
}
