package consulunit

import (
	"slices"
	"testing"
	"time"
)

func TestOnlyAnAgentThatWaitsOnReplacedTokensIsRestarted(t *testing.T) {
	const never = 0
	for name, tc := range map[string]struct {
		phase phase
		// These are seconds since the boot. The watch looks every two, from 100 to 200.
		started    int
		replaced   []int
		clockError time.Duration
		want       int
	}{
		"the file stays":                  {phase: closed, started: 101, want: never},
		"replaced before the start":       {phase: closed, started: 120, replaced: []int{105}, want: never},
		"replaced just before the start":  {phase: closed, started: 120, replaced: []int{119}, want: never},
		"replaced after the start":        {phase: closed, started: 101, replaced: []int{150}, want: 160},
		"replaced again and again":        {phase: closed, started: 101, replaced: []int{150, 155, 159}, want: 160},
		"systemd has given up":            {phase: timedOut, started: 101, replaced: []int{150}, want: 160},
		"stopped, or open and not joined": {phase: idle, started: 101, replaced: []int{150}, want: never},
		"the clock has stepped forwards": {
			phase: closed, started: 101, replaced: []int{150}, clockError: time.Hour, want: 158,
		},
		"the clock has stepped backwards": {
			phase: closed, started: 101, replaced: []int{150}, clockError: -time.Hour, want: 160,
		},
		"an old file is from the future":   {phase: closed, started: 101, clockError: -time.Hour, want: never},
		"replaced before, and again after": {phase: closed, started: 120, replaced: []int{105, 170}, want: 180},
	} {
		seconds := func(n int) time.Duration { return time.Duration(n) * time.Second }
		var w watch
		got := never
		for now := 100; now <= 200 && got == never; now += 2 {
			writes := slices.DeleteFunc(append([]int{1}, tc.replaced...), func(at int) bool { return at > now })
			written := slices.Max(writes)
			s := sighting{at: seconds(now), written: time.Unix(int64(written), 0)}
			s.age = seconds(now-written) + tc.clockError
			if now >= tc.started {
				s.phase, s.startedAt = tc.phase, seconds(tc.started)
			}
			if w.stuck(s) {
				got = now
			}
		}
		if got != tc.want {
			t.Errorf("%s: restarted at %d, want %d", name, got, tc.want)
		}
	}
}

func TestPhaseFollowsTheUnit(t *testing.T) {
	for name, tc := range map[string]struct {
		unit   unitState
		closed bool
		want   phase
	}{
		"running and open":        {unitState{active: "active", pid: 1}, false, started},
		"running and closed":      {unitState{active: "active", pid: 1}, true, closed},
		"about to be restarted":   {unitState{active: "active", pid: 1, hasJob: true}, false, idle},
		"starting and closed":     {unitState{active: "activating", sub: "start", pid: 1, hasJob: true}, true, closed},
		"starting and open":       {unitState{active: "activating", sub: "start", pid: 1, hasJob: true}, false, idle},
		"waiting for regkeep":     {unitState{active: "activating", sub: "start-pre", hasJob: true}, true, idle},
		"being stopped":           {unitState{active: "deactivating", pid: 1}, true, idle},
		"stopped by the operator": {unitState{active: "inactive"}, true, idle},
		"exited":                  {unitState{active: "failed", result: "exit-code"}, true, idle},
		"timed out":               {unitState{active: "failed", result: "timeout"}, true, timedOut},
	} {
		if got, err := tc.unit.phase(func() (bool, error) { return tc.closed, nil }); got != tc.want || err != nil {
			t.Errorf("%s: the phase is %d (%v), want %d", name, got, err, tc.want)
		}
	}
}
