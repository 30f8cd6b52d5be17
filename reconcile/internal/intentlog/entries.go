package intentlog

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// restoreFor is how long regkeep tries to restore a lost entry.
const restoreFor = time.Hour

// Syncer is not safe for concurrent use.
type Syncer struct {
	History
	// Configured may be nil.
	Configured Configured
	dir        datadir.Dir

	// compared is set once this process has compared the log with the agent's files.
	compared bool
	// unbroken is set if no reading has failed since the last whole one, so the agent cannot have restarted.
	// afterStart is set if it is known to have, or if there has been no whole reading.
	unbroken, afterStart bool
	// withoutFile has the recorded entries that are listed without their files.
	withoutFile map[registry.Key]absence
	// differing has since when each service's file has been at odds with what the agent runs.
	differing  map[registry.Key]time.Time
	departures map[registry.Key]departure
	// mismatches has the problems of the last whole reading with files that are missing, left over or differing.
	mismatches      []problem.Problem
	loggedLeftovers map[registry.Key]bool

	// endangered has the lost entries that the agent still holds in its memory.
	endangered map[registry.Key]bool
	notices    problem.Notices
}

// NewSyncer returns a Syncer for the log of history. It needs Use.
func NewSyncer(history History) *Syncer {
	return &Syncer{History: history, departures: map[registry.Key]departure{}, differing: map[registry.Key]time.Time{}}
}

// Use sets the data directory that the next readings are of.
func (s *Syncer) Use(dir datadir.Dir) {
	if dir.Path != s.dir.Path {
		s.endangered, s.compared = nil, false
		s.AgentStopped()
	}
	s.dir = dir
	s.Interrupt()
}

// SameDirectory reports whether the data directory is still the one in the log. If not,
// a missing file is no deregistration, and only Whole can tell what it is.
func (s *Syncer) SameDirectory() bool {
	identity := s.dir.Identity()
	return identity.Serf != "" && identity == s.Log.Owner().DataDir
}

// Some takes in a reading of some units. before has their files at the last reading.
func (s *Syncer) Some(o *node.Observation, before []*registry.Entry) {
	for _, e := range o.Local.Files {
		s.recordIfRunning(o, e, false)
		s.markLeftover(o, e.Key)
	}
	for _, e := range before {
		if o.Local.Files[e.Key] == nil && !o.Local.Agent.Has(e.Key) && !s.dir.Ruined(e.Key) {
			s.depart(e.Key, node.UnitOfFile(e), o.Now)
		}
	}
}

// Moved takes in the files that a move wrote.
func (s *Syncer) Moved(files []*registry.Entry) {
	for _, e := range files {
		s.record(e, false)
	}
}

// Whole takes in a reading of the whole node. It returns the entries that were lost
// with the data directory and are not back yet.
func (s *Syncer) Whole(o *node.Observation, held map[secret.Fingerprint]intent.Holder) (lost registry.Set) {
	files := o.Local.Files
	if files == nil {
		return nil
	}
	records := s.Log.Entries.All()
	identity, wiped := s.markLosses(o, records)
	unexplained := s.unexplainedTokens(files, records, held)
	for _, e := range files {
		s.recordIfRunning(o, e, unexplained[e.Token])
		s.markLeftover(o, e.Key)
	}

	lost = registry.Set{}
	withoutFile, endangered := map[registry.Key]absence{}, s.endangered
	s.endangered = map[registry.Key]bool{}
	for key, record := range records {
		if files[key] != nil {
			continue
		}
		// An agent that has started anew, and holds an entry without a file, has it from its configuration.
		sameAgent := s.unbroken && !wiped
		wasEndangered := endangered[key] && !wiped
		inMemoryOnly := o.Local.Agent.Has(key) && (sameAgent || wasEndangered)
		switch {
		case !record.Lost.IsZero() && inMemoryOnly:
			s.endangered[key] = true
		case !record.Lost.IsZero() && sameAgent && wasEndangered:
			s.giveUpEndangered(key, o.Now)
		case !record.Lost.IsZero():
			if e, err := registry.ParseEntry(key.Kind, record.Definition); err == nil && o.Now.Sub(record.Lost) < restoreFor {
				lost[key] = e
			} else {
				s.Log.Entries.Expire(key)
			}
		case identity.Serf == "": // a wipe is under way
		case len(o.Local.Broken) > 0 && o.Local.Agent.Has(key): // its file may be the broken one
		case !o.Local.Agent.Has(key):
			s.depart(key, registry.Key{}, o.Now)
		default:
			withoutFile[key] = cmp.Or(s.withoutFile[key], absence{since: o.Now, afterStart: s.afterStart || wiped})
		}
	}
	s.withoutFile, s.unbroken, s.afterStart = withoutFile, true, false
	s.mismatches = slices.Concat(s.judgeAbsences(o.Now), s.judgeLeftovers(o), s.judgeDiffering(o))
	s.forgetTokens(o.Now)
	return lost
}

// Interrupt is called when a reading could not be taken.
func (s *Syncer) Interrupt() { s.unbroken, s.mismatches = false, nil }

// AgentStopped is called, with Interrupt, when nothing listens at the agent's address.
func (s *Syncer) AgentStopped() { s.withoutFile, s.afterStart = nil, true }

// unexplainedTokens finds the unknown tokens that entries went to, from one of ours, since
// the last run. That may be the last run's own moves, if it could not write the log.
func (s *Syncer) unexplainedTokens(files registry.Set, records map[registry.Key]intent.Record, held map[secret.Fingerprint]intent.Holder) map[secret.Token]bool {
	if s.compared {
		return nil
	}
	s.compared = true
	unexplained := map[secret.Token]bool{}
	for key, e := range files {
		_, wasHeld := held[records[key].Token]
		_, isHeld := held[e.Token.Fingerprint()]
		if wasHeld && !isHeld {
			unexplained[e.Token] = true
		}
	}
	return unexplained
}

// record writes a file's record, if it differs.
func (s *Syncer) record(e *registry.Entry, unexplained bool) {
	old, known := s.Log.Entries.Get(e.Key)
	record := intent.Record{Definition: e.Definition, Token: e.Token.Fingerprint(), Unexplained: unexplained}
	switch {
	case !known:
	case old.Token != record.Token:
		record.Moved = e.Written
	case old.Lost.IsZero() && bytes.Equal(old.Definition, e.Definition) && (!old.Unexplained || !e.Written.After(old.Moved)):
		return
	default:
		record.Moved = old.Moved
	}
	record.Leftover = old.Leftover
	if record.Unexplained {
		record.Moved = e.Written // a later write is the owner's, and ends the doubt
	}
	if !bytes.Equal(old.Definition, e.Definition) {
		s.outdate(e.Key, e)
	}
	s.Log.Entries.Put(e.Key, record)
}
