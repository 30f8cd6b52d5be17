package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/registry/intent"
	"regkeep/tokens"
	"regkeep/tokens/problem"
	"regkeep/tokens/textfile"
	"regkeep/tokens/wait"
)

const mendStateEvery = 3 * wait.Beat

// stateDir keeps the state directory right while the daemon runs. Everything in it is also in
// memory, so what is deleted or damaged there is written anew.
type stateDir struct {
	lock      *intent.DirLock
	socket    *control.Socket
	unwrapped []byte // as last seen whole

	mu     sync.Mutex
	err    error          // of the last mending
	leases intent.Rewrite // the last time that a file of leases was written anew
}

// openState locks the state directory, and opens the intent log and the leases.
func (d *daemon) openState(path string) error {
	lock, err := intent.Lock(path)
	if errors.Is(err, intent.ErrLocked) {
		return fmt.Errorf("-state-dir %w; stop that one, or give this one another directory", err)
	} else if err != nil {
		return config.BadSetup("-state-dir: %w; give a directory of its own that this user may write", err)
	}
	d.log, err = intent.Open(path)
	if err != nil {
		_ = lock.Close()
		return fmt.Errorf("open the intent log: %w", err)
	}
	d.state.lock = lock
	d.store, err = tokens.OpenStore(path, d.logger)
	if err != nil {
		d.close()
		return fmt.Errorf("open the leases: %w", err)
	}
	d.log.WriteOnlyIf(lock.Hold)
	d.store.WriteOnlyIf(lock.Hold)
	return nil
}

// keepState mends the state directory until ctx ends.
func (d *daemon) keepState(ctx context.Context) {
	for wait.UntilBeat(ctx, mendStateEvery) {
		d.mendState()
	}
}

func (d *daemon) mendState() {
	s := &d.state
	var rewritten []string
	err := s.lock.Hold()
	if err == nil {
		var leasesErr error
		rewritten, leasesErr = d.store.Mend()
		if leasesErr != nil && problem.State.In(d.keepers.Now().Problems()) {
			leasesErr = nil // a keeper reports that the leases cannot be written
		}
		err = cmp.Or(leasesErr, s.mendUnwrapped(d.settings().StateDir), d.rememberIfOwn(), d.log.Mend(), s.socket.Mend())
	}
	s.mu.Lock()
	changed := len(rewritten) > 0 || (err == nil) != (s.err == nil)
	s.err = err
	if len(rewritten) > 0 {
		s.leases = intent.Rewrite{At: time.Now(), Why: rewritten[0] + " was deleted or changed"}
	}
	s.mu.Unlock()
	if changed {
		d.health.Check() // logs it, which may be the only way to tell
	}
}

// mendUnwrapped keeps the file of a secret ID that came wrapped, and so cannot be had again.
func (s *stateDir) mendUnwrapped(dir string) error {
	const maxSize = 64 << 10
	path := filepath.Join(dir, "unwrapped-secret-id.json")
	if text, err := textfile.Read(path, maxSize); err == nil && json.Valid(text) {
		s.unwrapped = text
	} else if s.unwrapped != nil {
		if err := textfile.Replace(path, s.unwrapped, textfile.Access{}); err != nil {
			return fmt.Errorf("write %s: %w", path, err)
		}
	}
	return nil
}

func (d *daemon) stateProblems() (problems []problem.Problem) {
	s := &d.state
	s.mu.Lock()
	defer s.mu.Unlock()
	add := func(format string, args ...any) {
		problems = append(problems, problem.New(problem.State, format, args...))
	}
	if errors.Is(s.err, intent.ErrLocked) {
		add("the state directory was made anew, and %v; leases are renewed but not recorded: stop that one", s.err)
	} else if s.err != nil {
		add("the state directory cannot be kept up to date: %v; "+
			"leases are renewed, but a restart may forget them", s.err)
	}
	const advice = "find what else writes to the state directory"
	if log := d.log.LastRewrite(); time.Since(log.At) < problem.NoticeFor {
		add("the intent log was set aside and is written anew from memory (%s); %s", log.Why, advice)
	}
	if time.Since(s.leases.At) < problem.NoticeFor {
		add("the leases are written anew from memory, since %s; %s", s.leases.Why, advice)
	}
	return problems
}
