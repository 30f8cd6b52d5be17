package intentlog

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
	"regkeep/tokens/problem"
	"regkeep/tokens/wait"
)

// This file is about files that are not what the agent holds: missing, left over or differing.

// mismatchLasts is how long that may be put down to a write, a reload or a wipe that is under way.
const mismatchLasts = 10 * time.Second

// Configured lists the IDs and names of the services and checks in Consul's configuration files.
// known is false if they cannot all be read.
type Configured func() (ids []string, known bool)

// absence is since when a recorded entry has been listed without its file.
type absence struct {
	since time.Time
	// sameAgent is set if the agent cannot have restarted since the file was last seen.
	sameAgent bool
}

// judgeAbsences forgets the entries that have gone into Consul's configuration, for which the agent
// deletes the file itself, and reports the others. Their records stay, and keep their tokens alive.
func (s *Syncer) judgeAbsences(now time.Time) []problem.Problem {
	keys := slices.SortedFunc(maps.Keys(s.withoutFile), registry.Key.Compare)
	if len(keys) == 0 {
		return nil
	}
	ids, known := []string{}, false
	if s.Configured != nil {
		ids, known = s.Configured()
	}
	keys = slices.DeleteFunc(keys, func(key registry.Key) bool {
		record, _ := s.Log.Entries.Get(key)
		e, err := registry.ParseEntry(key.Kind, record.Definition)
		lasted := now.Sub(s.withoutFile[key].since) >= mismatchLasts
		// An agent that has started anew can have an entry without a file only from its configuration.
		presumed := lasted && !known && !s.withoutFile[key].sameAgent
		configured := err != nil || presumed || slices.ContainsFunc(ids, func(id string) bool {
			return id == key.ID || strings.EqualFold(id, node.UnitOfFile(e).ID)
		})
		if configured {
			s.Log.Entries.Delete(key)
			delete(s.withoutFile, key)
		}
		return configured || !lasted
	})
	if len(keys) == 0 {
		return nil
	}
	step := "put the file back, or have its owner register it again"
	if !known {
		step += "; if it is now in Consul's configuration, which regkeep cannot read, restart regkeep"
	}
	return []problem.Problem{problem.New(problem.DataDir, "%s has lost its file in Consul's data directory (%d missing in all), "+
		"so it cannot be moved, and the agent's next reload drops it; %s", keys[0], len(keys), step)}
}

// judgeLeftovers marks the records of the services that are only files, so that they are never restored,
// and reports those files.
func (s *Syncer) judgeLeftovers(o *node.Observation) []problem.Problem {
	var lasting []string
	for key, e := range o.Local.Files {
		record, _ := s.Log.Entries.Get(key)
		switch leftover := slices.Contains(o.Local.Leftovers, e); {
		case leftover && record.Leftover.IsZero():
			record.Leftover = o.Now
			s.Log.Entries.Put(key, record)
		case leftover && o.Now.Sub(record.Leftover) >= mismatchLasts:
			lasting = append(lasting, s.dir.PathOf(e)+" holds "+key.String())
		case !leftover && !record.Leftover.IsZero():
			record.Leftover = time.Time{}
			s.Log.Entries.Put(key, record)
		}
	}
	if len(lasting) == 0 {
		return nil
	}
	return []problem.Problem{problem.New(problem.DataDir, "%s (%d in all), which is not registered, and which the agent's "+
		"next reload would bring back; remove the file, unless you want that", slices.Min(lasting), len(lasting))}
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
		} else if o.Now.Sub(since) >= mismatchLasts {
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
		if due := since.Add(mismatchLasts); due.After(o.Now) {
			next = wait.Earliest(next, due)
		}
	}
	for _, a := range s.withoutFile {
		consider(a.since)
	}
	for _, since := range s.differing {
		consider(since)
	}
	for _, e := range o.Local.Leftovers {
		record, _ := s.Log.Entries.Get(e.Key)
		consider(record.Leftover)
	}
	return next
}

// HasMismatch reports whether there is a problem that only a whole reading can end.
func (s *Syncer) HasMismatch() bool { return len(s.mismatches) > 0 }
