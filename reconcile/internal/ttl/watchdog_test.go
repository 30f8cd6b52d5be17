package ttl

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
)

const checkTTL, beatEvery, moveEvery = 10 * time.Second, 3 * time.Second, 4 * time.Second

// machine is an agent with one TTL check, its disk and its clock, beside a watchdog.
type machine struct {
	t        *testing.T
	log      *intent.Log
	watchdog *Watchdog
	boot     time.Time

	mu                 sync.Mutex
	skew               time.Duration // of the wall clock
	readOnly, full     bool
	hidden, down       bool // heartbeats' records cannot be read; the agent is stopped
	status             string
	timer              time.Time // when the agent last started it
	written            time.Time
	record, unfinished time.Time
}

func (m *machine) with(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
}

func (m *machine) wall() time.Time { return time.Now().Add(m.skew) }

func (m *machine) clock() (wall time.Time, uptime time.Duration) {
	m.with(func() { wall = m.wall() })
	return wall, time.Since(m.boot)
}

func (m *machine) check() *registry.Entry {
	e := &registry.Entry{Key: registry.CheckKey("beat"), TTL: checkTTL}
	m.with(func() { e.Written = m.written })
	return e
}

func (m *machine) ReadSome(datadir.Selection) (datadir.Contents, error) {
	e := m.check()
	return datadir.Contents{Entries: registry.Set{e.Key: e}}, nil
}

func (m *machine) Heartbeat(*registry.Entry) (beat registry.Heartbeat) {
	m.with(func() {
		if !m.hidden {
			beat.At = m.record
		}
	})
	return beat
}

func (m *machine) UnfinishedHeartbeat(*registry.Entry) (at time.Time) {
	m.with(func() { at = m.unfinished })
	return at
}

func (m *machine) currentStatus() (status string) {
	m.with(func() {
		if !m.down && time.Since(m.timer) > checkTTL {
			m.status = registry.Critical
		}
		status = m.status
	})
	return status
}

func (m *machine) beat(status string) (stored bool) {
	m.with(func() {
		if m.down {
			return
		}
		m.status, m.timer, stored = status, time.Now(), !m.readOnly && !m.full
		if stored {
			m.record, m.unfinished = m.wall(), time.Time{}
		} else if m.full {
			m.unfinished = m.wall()
		}
	})
	return stored
}

func (m *machine) RoundTrip(r *http.Request) (*http.Response, error) {
	w, status := httptest.NewRecorder(), m.currentStatus()
	if strings.Contains(r.URL.Path, "/fail/") {
		status = registry.Critical
	}
	var down bool
	m.with(func() { down = m.down })
	switch {
	case down:
		return nil, http.ErrServerClosed
	case r.Method == http.MethodGet:
		_ = json.NewEncoder(w).Encode(map[string]struct{ CheckID, Status string }{"beat": {"beat", status}})
	case !m.beat(status):
		http.Error(w, `failed persisting state for check "beat"`, http.StatusInternalServerError)
	}
	return w.Result(), nil
}

// move is skipped where the planner would leave the check.
func (m *machine) move() {
	u := &registry.Unit{Head: m.check()}
	var down bool
	m.with(func() { down = m.down })
	if down {
		m.watchdog.AgentDown()
		return
	}
	if m.watchdog.Unrecorded(u.Head) {
		return
	}
	m.currentStatus()
	m.watchdog.BeforeMove(u)
	var err error
	m.with(func() {
		m.timer = time.Now()
		if m.readOnly || m.full {
			err = consul.ErrNotStored
		} else {
			m.written = m.wall()
		}
	})
	m.watchdog.AfterMove(u, false, err)
	m.watchdog.wake.Notify()
}

func (m *machine) start() {
	client, err := consul.New(consul.Options{URL: &url.URL{Scheme: "http", Host: "agent"}, Transport: m})
	if err != nil {
		m.t.Fatal(err)
	}
	history := intentlog.History{Log: m.log, Logger: hclog.NewNullLogger()}
	m.watchdog = Start(Options{History: history, Consul: client, Files: m, Clock: m.clock, Recorded: func() {}})
}

// mishap happens at one second of a run, and may end at a later one.
type mishap struct {
	begin, end func(*machine)
	lasts      int
}

func mishaps() map[string]mishap {
	set := func(field func(*machine) *bool, lasts int) mishap {
		to := func(value bool) func(*machine) { return func(m *machine) { m.with(func() { *field(m) = value }) } }
		return mishap{to(true), to(false), lasts}
	}
	all := map[string]mishap{
		"nothing":                 {begin: func(*machine) {}},
		"a read-only disk":        set(func(m *machine) *bool { return &m.readOnly }, 1000),
		"a disk that is mended":   set(func(m *machine) *bool { return &m.readOnly }, 9),
		"a full disk":             set(func(m *machine) *bool { return &m.full }, 1000),
		"a disk full for a while": set(func(m *machine) *bool { return &m.full }, 8),
		"records that are hidden": set(func(m *machine) *bool { return &m.hidden }, 1000),
		"a restart of the agent": {
			func(m *machine) { m.with(func() { m.down = true }) },
			func(m *machine) {
				m.watchdog.AgentDown()
				m.with(func() { m.down, m.timer = false, time.Now() })
			}, 8,
		},
	}
	for _, step := range []time.Duration{2 * time.Hour, 8 * time.Second, -8 * time.Second, -time.Hour} {
		all[fmt.Sprint("a step of ", step)] = mishap{begin: func(m *machine) { m.with(func() { m.skew = step }) }}
		all[fmt.Sprint("a restart with a step of ", step)] = mishap{begin: func(m *machine) {
			m.watchdog.Stop()
			m.with(func() { m.skew = step })
			m.start()
		}}
	}
	return all
}

// runFor has the check moved all along, and its owner alive until a second of the run. It
// returns how long after the last heartbeat the check turned critical, or zero.
func runFor(t *testing.T, trouble mishap, troubleAt, aliveUntil int) (lapse time.Duration, events []intent.Event) {
	synctest.Test(t, func(t *testing.T) {
		m := &machine{t: t, log: intent.InMemory(), boot: time.Now().Add(-time.Hour), written: time.Now()}
		m.start()
		defer func() { m.watchdog.Stop() }()
		var lastBeat time.Time
		for second := 0; second < 90 && lapse == 0; second++ {
			if second == troubleAt {
				trouble.begin(m)
			}
			if trouble.end != nil && second == troubleAt+trouble.lasts {
				trouble.end(m)
			}
			elapsed := time.Duration(second) * time.Second
			if second < aliveUntil && elapsed%beatEvery == 0 {
				m.beat(registry.Passing)
				lastBeat = time.Now()
			}
			time.Sleep(time.Second / 2)
			if elapsed%moveEvery == 0 {
				m.move()
			}
			time.Sleep(time.Second / 2)
			if m.currentStatus() == registry.Critical {
				lapse = time.Since(lastBeat)
			}
		}
		events, _ = m.log.History(100)
	})
	return lapse, events
}

func TestNoMishapFailsALiveCheck(t *testing.T) {
	for name, trouble := range mishaps() {
		for at := 12; at < 24; at++ {
			if lapse, events := runFor(t, trouble, at, 1000); lapse != 0 {
				t.Errorf("with %s at second %d the check failed: %v", name, at, events)
			}
		}
	}
}

func TestNoMishapKeepsADeadCheckAlive(t *testing.T) {
	for name, trouble := range mishaps() {
		for at := 12; at < 24; at++ {
			// A mishap may cost the time that had run, and the agent's own timer then has to run out.
			limit := 3*checkTTL + time.Second
			if name == "nothing" {
				limit = checkTTL + time.Second
			}
			lapse, events := runFor(t, trouble, at, 16)
			if lapse < checkTTL || lapse > limit {
				t.Errorf("with %s at second %d the check failed after %s: %v", name, at, lapse, events)
			}
			if name == "nothing" && (len(events) != 1 || events[0].Action != string(task.ExpireTTL)) {
				t.Errorf("the history has %v", events)
			}
		}
	}
}
