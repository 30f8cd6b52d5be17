package intentlog

import (
	"bytes"
	"cmp"
	"fmt"
	"iter"
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
	"regkeep/tokens/problem"
	"regkeep/tokens/wait"
)

// This file is about files that are not what the agent holds: missing, left over or differing.

// Configured lists the services and checks in Consul's configuration files, but for those whose
// IDs the agent makes from a service's. known is false if the files cannot all be read.
type Configured func() (keys []registry.Key, known bool)

// absence is since when a recorded entry has been listed without its file.
type absence struct {
	since time.Time
	// afterStart is set if the agent, or regkeep, has started since the file was last seen.
	afterStart bool
}

// judgeAbsences forgets the entries that have gone into Consul's configuration, for which the agent
// deletes the file itself, and reports the others. Their records stay, and keep their tokens alive.
func (s *Syncer) judgeAbsences(now time.Time) []problem.Problem {
	if len(s.withoutFile) == 0 {
		return nil
	}
	var configured, missing []registry.Key
	known := false
	if s.Configured != nil {
		configured, known = s.Configured()
	}
	for key, a := range s.withoutFile {
		lasted := now.Sub(a.since) >= node.MismatchLasts
		// An agent that has started anew can have an entry without a file only from its configuration.
		presumed := lasted && !known && a.afterStart
		switch {
		case presumed || slices.ContainsFunc(configured, key.DefinedBy):
			s.Log.Entries.Delete(key)
			delete(s.withoutFile, key)
		case lasted:
			missing = append(missing, key)
		}
	}
	if len(missing) == 0 {
		return nil
	}
	step := "put the file back, or have its owner register it again"
	if !known {
		step += "; if it is now in Consul's configuration, which regkeep cannot read, restart regkeep"
	}
	first := slices.MinFunc(missing, registry.Key.Compare)
	return []problem.Problem{problem.New(problem.DataDir, "%s has lost its file in Consul's data directory (%d missing in all), "+
		"so it cannot be moved, and the agent's next reload drops it; %s", first, len(missing), step)}
}

// markLeftover keeps Record.Leftover, by which an entry that is only a file is never moved or restored.
// The mark stays until the agent is seen to hold the entry.
func (s *Syncer) markLeftover(o *node.Observation, key registry.Key) {
	leftover, known := o.Local.Leftovers[key]
	if !known && !o.Local.Agent.Has(key) {
		return
	}
	record, _ := s.Log.Entries.Get(key)
	switch marked := !record.Leftover.IsZero(); {
	case leftover && !marked:
		record.Leftover = o.Now
		s.Log.Entries.Put(key, record)
	case marked && !leftover:
		record.Leftover = time.Time{}
		s.Log.Entries.Put(key, record)
	}
}

// leftovers yields the files that a reading shows to be left over, each with the time since when.
func (s *Syncer) leftovers(o *node.Observation) iter.Seq2[*registry.Entry, time.Time] {
	return func(yield func(*registry.Entry, time.Time) bool) {
		for key, leftover := range o.Local.Leftovers {
			if record, _ := s.Log.Entries.Get(key); leftover && !yield(o.Local.Files[key], record.Leftover) {
				return
			}
		}
	}
}

func (s *Syncer) judgeLeftovers(o *node.Observation) []problem.Problem {
	var lasting []string
	logged := map[registry.Key]bool{}
	for e, since := range s.leftovers(o) {
		if o.Now.Sub(since) < node.MismatchLasts {
			continue
		}
		if !s.loggedLeftovers[e.Key] {
			s.Logger.Warn("a file is left over in Consul's data directory", "path", s.dir.PathOf(e), "entry", e.String())
		}
		lasting, logged[e.Key] = append(lasting, s.dir.PathOf(e)+" holds "+e.String()), true
	}
	s.loggedLeftovers = logged
	if len(lasting) == 0 {
		return nil
	}
	return []problem.Problem{problem.New(problem.DataDir, "%s (%d in all), which is not registered, and which the agent's next reload "+
		"may bring back; unless you want that, remove each file that regkeep has logged as left over", slices.Min(lasting), len(lasting))}
}

// recordIfRunning is record, unless a service's file has changed to something that the agent does not run.
// The record then stays, since it has what to restore, and the token that the service is really on.
func (s *Syncer) recordIfRunning(o *node.Observation, e *registry.Entry, unexplained bool) {
	old, _ := s.Log.Entries.Get(e.Key)
	if !bytes.Equal(old.Definition, e.Definition) && node.FileOtherwise(o.Local.Agent.Service(e.ID), e) != "" {
		s.differing[e.Key] = cmp.Or(s.differing[e.Key], o.Now)
		return
	}
	delete(s.differing, e.Key)
	s.record(e, unexplained)
}

func (s *Syncer) judgeDiffering(o *node.Observation) []problem.Problem {
	var lasting []string
	for key, since := range s.differing {
		if e := o.Local.Files[key]; e == nil {
			delete(s.differing, key)
		} else if o.Now.Sub(since) >= node.MismatchLasts {
			lasting = append(lasting, fmt.Sprintf("%s has %s for %s", s.dir.PathOf(e), node.FileOtherwise(o.Local.Agent.Service(e.ID), e), key))
		}
	}
	if len(lasting) == 0 {
		return nil
	}
	return []problem.Problem{problem.New(problem.DataDir, "%s than the agent runs it with (%d in all), so it cannot be moved, and "+
		"the agent's next reload changes it; have its owner register it again", slices.Min(lasting), len(lasting))}
}

// NextLook is when a mismatch will have lasted. It is zero if there is no such time.
func (s *Syncer) NextLook(o *node.Observation) (next time.Time) {
	consider := func(since time.Time) {
		if due := since.Add(node.MismatchLasts); due.After(o.Now) {
			next = wait.Earliest(next, due)
		}
	}
	for _, a := range s.withoutFile {
		consider(a.since)
	}
	for _, since := range s.differing {
		consider(since)
	}
	for _, since := range s.leftovers(o) {
		consider(since)
	}
	return next
}

// HasMismatch reports whether there is a problem that only a whole reading can end.
func (s *Syncer) HasMismatch() bool { return len(s.mismatches) > 0 }
