package reconcile

import (
	"maps"
	"slices"
	"time"
)

const (
	// A write that has been needed maxReturns times, each within fightWindow of the
	// last, is being undone by something else.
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

func (f fight) on(now time.Time) bool {
	return f.count >= maxReturns && now.Sub(f.last) < max(fightQuiet, 2*f.gap)
}

type fights map[task]fight

func (f fights) note(t task, now time.Time) {
	last := f[t]
	if now.Sub(last.last) > fightWindow {
		last = fight{last: now}
	}
	f[t] = fight{count: last.count + 1, last: now, gap: now.Sub(last.last)}
}

func (f fights) expire(now time.Time) {
	maps.DeleteFunc(f, func(_ task, run fight) bool { return now.Sub(run.last) > fightWindow && !run.on(now) })
}

func (pl *planner) planFights() {
	var on []task
	for t, run := range pl.fights {
		if run.on(pl.now) {
			on = append(on, t)
		}
	}
	if len(on) == 0 {
		return
	}
	t := slices.MinFunc(on, func(a, b task) int { return a.key.Compare(b.key) })
	where := "changes or deletes its catalog row"
	if t.action == actRegister {
		where = "deregisters it at the agent"
	}
	pl.problem(codeFight, "%s (%d in all) was put back %d times, and something still %s; find and stop that, or -exclude the entry", t.key, len(on), pl.fights[t].count, where)
}
