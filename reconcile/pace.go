package reconcile

import (
	"time"

	"regkeep/registry"
	"regkeep/tokens/wait"
)

// Consul goes through all of a node's rows for any list, also a filtered one. So the
// gaps between reads grow with the number of rows, which keeps their cost a fixed share.
const (
	// gapPerRow is the gap between two full syncs, and before a reading of units that is urgent.
	gapPerRow    = 100 * time.Microsecond
	minGap       = 5 * time.Millisecond
	maxUrgentGap = 100 * time.Millisecond
	// Other readings of units wait twice as long, within these bounds. On a large node they
	// then share the reading that follows a poll.
	minRoutineGap = 150 * time.Millisecond
	maxRoutineGap = time.Second
	// filesSettle lets the agent finish the several files of one registration.
	filesSettle = 10 * time.Millisecond

	// auditPerRow is the gap between full syncs while all is well. Else it is minAuditGap.
	auditPerRow = 15 * time.Millisecond
	minAuditGap = 10 * time.Second
	maxAuditGap = 2 * time.Minute

	// pollEvery is how often the local agent is asked for its failing checks.
	pollEvery = wait.Beat
	// retryEvery is the gap while the local agent cannot be read, or a token, a right or the log fails.
	retryEvery = time.Second
)

// readings is a set of kinds of reading.
type readings uint8

const (
	anyReading readings = 1 << iota // of some units, or of the whole node
	wholeReading
)

// pace says when to read, and what.
type pace struct {
	rows   int
	unwell bool

	lastSync   time.Time // when it ended
	syncWanted time.Time // zero if only the audit is
	// leader has the readings that must next come from the leader.
	leader readings

	// outdated has the units whose cached state is known to be out of date.
	outdated   map[registry.Key]bool
	lastRead   time.Time
	readWanted time.Time
	// lastRoutine is the last reading that a change on the node caused, and not one of
	// regkeep's own timers or writes. changed is set if the next one will be such.
	lastRoutine time.Time
	changed     bool
	// wholeOnly is set while single units cannot be read.
	wholeOnly bool

	polling  bool
	lastPoll time.Time
}

func newPace() pace {
	return pace{outdated: map[registry.Key]bool{}, wholeOnly: true, polling: true}
}

func (p *pace) gap() time.Duration { return max(time.Duration(p.rows)*gapPerRow, minGap) }

// syncAt asks for a full sync at a time, or as soon after it as the gap allows.
func (p *pace) syncAt(t time.Time) { p.syncWanted = wait.Earliest(p.syncWanted, t) }

func (p *pace) syncSoon() { p.syncAt(time.Now()) }

// syncAtOnce does not wait for the gap.
func (p *pace) syncAtOnce() { p.lastSync = time.Time{} }

func (p *pace) nextSync() time.Time {
	audit := min(max(time.Duration(p.rows)*auditPerRow, minAuditGap), maxAuditGap)
	if p.unwell {
		audit = minAuditGap
	}
	wanted := wait.Earliest(p.syncWanted, p.lastSync.Add(audit))
	if p.wholeOnly && len(p.outdated) > 0 {
		wanted = wait.Earliest(wanted, p.readWanted)
	}
	return wait.Latest(wanted, p.lastSync.Add(p.gap()))
}

func (p *pace) syncDue(now time.Time) bool { return !now.Before(p.nextSync()) }

// readLater is for a unit whose files or catalog rows have changed.
func (p *pace) readLater(unit registry.Key) {
	p.changed = true
	gap := min(max(2*p.gap(), minRoutineGap), maxRoutineGap)
	p.want(unit, wait.Latest(time.Now().Add(filesSettle), p.lastRoutine.Add(gap)))
}

// readSoon is for a unit that a plan or a write waits for.
func (p *pace) readSoon(unit registry.Key) {
	p.want(unit, wait.Latest(time.Now(), p.lastRead.Add(min(p.gap(), maxUrgentGap))))
}

// confirm has a unit read from the leader. Only that shows that a write arrived.
func (p *pace) confirm(unit registry.Key) {
	p.readSoon(unit)
	p.leader |= anyReading
}

// readHealth is for a unit whose health has changed.
func (p *pace) readHealth(unit registry.Key) {
	p.changed = true
	p.readSoon(unit)
}

func (p *pace) want(unit registry.Key, at time.Time) {
	if len(p.outdated) == 0 {
		p.readWanted = time.Time{}
	}
	p.outdated[unit] = true
	p.readWanted = wait.Earliest(p.readWanted, at)
}

// nextRead is zero if no unit waits, or only a full sync can read it.
func (p *pace) nextRead() time.Time {
	if len(p.outdated) == 0 || p.wholeOnly {
		return time.Time{}
	}
	return p.readWanted
}

// isDue is false of the zero time, which stands for never.
func isDue(t time.Time) bool { return !t.IsZero() && !time.Now().Before(t) }

// didRead ends the wait of all outdated units.
func (p *pace) didRead(fromLeader bool) {
	p.outdated, p.lastRead = map[registry.Key]bool{}, time.Now()
	if p.changed {
		p.lastRoutine, p.changed = p.lastRead, false
	}
	if fromLeader {
		p.leader &^= anyReading
	}
}

func (p *pace) didSync(fromLeader bool) {
	p.didRead(fromLeader)
	p.lastSync, p.syncWanted = time.Now(), time.Time{}
	if fromLeader {
		p.leader = 0
	}
}

// nextPoll is zero if the agent is not being polled.
func (p *pace) nextPoll(observed bool) time.Time {
	if !p.polling || !observed {
		return time.Time{}
	}
	return wait.NextBeat(p.lastPoll, pollEvery)
}
