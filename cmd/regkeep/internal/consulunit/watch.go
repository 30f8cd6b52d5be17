// Package consulunit watches a start of the Consul agent under systemd.
//
// With auto_encrypt, an agent that starts on a dead token asks the servers for a certificate
// for ever. It opens no API, refuses SIGHUP and does not exit, so only a restart gives it
// another token. A restart would harm an agent that works, so all of these must hold first:
//
//   - The tokens file has been replaced since the agent started, at least ten seconds ago.
//   - Nothing listens at the agent's address in regkeep's settings.
//   - The agent's process listens on no port but that of gossip. So a wrong address does no harm.
//   - It is no server, which may be slow to start and needs no certificate from another.
package consulunit

import (
	"context"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/tokens/wait"
)

const (
	lookEvery = 2 * time.Second
	// grace lets a start finish that was under way when the file was replaced.
	grace = 10 * time.Second
)

// phase is how far the agent's start has come.
type phase int

const (
	// idle means that no start is under way, or that too little is known.
	idle phase = iota
	// closed means that the agent runs and has not opened its API.
	closed
	// timedOut means that systemd gave up on the start, and will not try again.
	timedOut
	// started means that there is nothing more to watch.
	started
)

// sighting is one look at the agent. Its times are since the machine's boot, so that a
// step of the clock, which is common just after a boot, changes nothing.
type sighting struct {
	phase phase
	// at is when the look was taken, and startedAt when the agent's process began.
	at, startedAt time.Duration
	// written is the tokens file's time of change, and age how long ago that was by the clock.
	written time.Time
	age     time.Duration
}

// watch remembers what it needs of earlier sightings.
type watch struct {
	last sighting
	// replacedAt is when the file was first replaced after the agent's start, if it is after that.
	replacedAt time.Duration
}

// stuck takes the next sighting, and reports whether the agent needs a restart.
func (w *watch) stuck(s sighting) bool {
	replaced := w.last.at != 0 && !s.written.IsZero() && !s.written.Equal(w.last.written)
	if replaced && w.replacedAt <= s.startedAt {
		// Whatever the clock says, that happened between the two sightings.
		w.replacedAt = min(max(s.at-s.age, w.last.at), s.at)
	}
	w.last = s
	hasOldTokens := w.replacedAt > s.startedAt && s.at-w.replacedAt >= grace
	return hasOldTokens && (s.phase == closed || s.phase == timedOut)
}

// WatchStart returns when the agent has started or ctx ends. Until then it restarts
// the agent whenever that is stuck on tokens that have been replaced.
func WatchStart(ctx context.Context, agent Agent, logger hclog.Logger) {
	var w watch
	var lastFailure string
	for {
		s, err := agent.look(ctx)
		if err == nil && s.phase == started {
			return
		}
		if err == nil && w.stuck(s) {
			logger.Warn("restarting Consul, whose API is closed and whose tokens are old", "unit", agent.Unit)
			_, err = systemctl(ctx, "--no-block", "restart", "--", agent.Unit)
		}
		if err != nil && ctx.Err() == nil && err.Error() != lastFailure {
			logger.Error("could not watch Consul's start, and will go on trying", "error", err)
			lastFailure = err.Error()
		}
		if !wait.Sleep(ctx, lookEvery) {
			return
		}
	}
}
