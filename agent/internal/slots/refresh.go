package slots

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"regkeep/reconcile"
	"regkeep/reconcile/orphan"
	"regkeep/registry/consul"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// Each setting of a slot is a line in the agent's log, and with persistence a write to its disk.
const (
	// refreshBare is for an agent that loses its slots in every reload.
	refreshBare = 5 * time.Second
	// refreshKept is for one that should not. Without persistence the slots are set all the
	// same, since the agent may not be reading the file, or another file may override it.
	refreshKept = time.Minute
	// refreshGap is the least time between two refreshes, and comes before each.
	refreshGap = time.Second
)

// Doubt has the slots set, and the file checked, again soon. It does not block.
func (s *Slots) Doubt() { s.doubted.Notify() }

// Note looks in a step's report for signs that the agent has lost its slots: it was away,
// or it left something to regkeep that it should have done itself.
func (s *Slots) Note(report reconcile.Report) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if report.Observed {
		s.self = report.Self
	}
	removed := slices.ContainsFunc(report.Orphans, func(o *orphan.Orphan) bool { return o.Result == orphan.Removed })
	if report.Complete && !s.inSync || report.Repairs > 0 || removed {
		s.Doubt()
	}
	s.inSync = report.Complete
}

// Run keeps the slots and the file as the sinks left them, until ctx ends.
func (s *Slots) Run(ctx context.Context) {
	for doubted := false; len(s.Names) > 0 && wait.Sleep(ctx, refreshGap); {
		err := s.refresh(ctx, doubted)
		if ctx.Err() != nil {
			return
		}
		s.noteFailure(err)
		pause := refreshKept
		if err != nil || s.File.Path == "" && !s.agent().PersistsTokens {
			pause = refreshBare
		}
		select {
		case <-ctx.Done():
		case <-s.doubted:
			doubted = true
		case <-time.After(pause - refreshGap):
			doubted = doubted && err != nil
		}
	}
}

// refresh reports no failure of a slot that never had its latest token. The keeper does that.
func (s *Slots) refresh(ctx context.Context, doubted bool) error {
	if err := s.writing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.writing.Release(1)
	ctx, cancel := context.WithTimeout(ctx, setWithin)
	defer cancel()
	failures, cleanup := []error{s.writeFile()}, s.Cleanup()
	if s.FileOnly {
		return failures[0]
	}
	toSet := maps.Clone(s.wanted)
	if s.foundWriting != nil {
		delete(toSet, consul.SlotDefault)
	}
	if !doubted && s.agent().PersistsTokens {
		clear(toSet)
	}
	for slot, token := range toSet {
		hadIt, err := s.set[slot] == token, errNoCleanup
		if cleanup != nil {
			err = s.setSlot(ctx, *cleanup, slot)
		}
		if hadIt {
			failures = append(failures, err)
		}
	}
	s.recheck(ctx, cleanup)
	return cmp.Or(failures...)
}

func (s *Slots) noteFailure(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if errors.Is(err, secret.ErrNoAnswer) {
		err = nil // the controller reports that
	}
	if (err == nil) != (s.failure == nil) {
		s.Changed()
	}
	s.failure = err
}

// Problems reports a token in the slot default that writes, a refresh that failed, and the slots that have left the settings.
func (s *Slots) Problems() (problems []problem.Problem) {
	s.mu.Lock()
	failure, foundWriting := s.failure, s.foundWriting
	s.mu.Unlock()
	if foundWriting != nil {
		problems = append(problems, problem.Problem{
			Code: problem.AgentSlot, Role: s.Names[consul.SlotDefault],
			Message: "the token in the slot default has turned out to write: " + foundWriting.Error(),
		})
	}
	if failure != nil {
		problems = append(problems, problem.Problem{Code: problem.AgentSlot, Message: fmt.Sprintf("the Consul agent may lose its own tokens in a reload or a restart: %v", failure)})
	}
	for _, held := range s.List() {
		if s.Names[held.Slot] == "" {
			problems = append(problems, problem.Problem{Code: problem.AgentSlot, Role: held.Role, Message: fmt.Sprintf(
				"the slot %s has left the settings, and may still hold the token %s, which is not replaced there; give the agent another, and then run: regkeep rotate -name %s -revoke-now -force",
				held.Slot, held.Token, held.Role)})
		}
	}
	return problems
}
