package reconcile

import (
	"bytes"
	"maps"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

const (
	// maxHeld bounds the fingerprints kept of tokens that no entry is on.
	maxHeld = 1000
	// A departure is kept for at least departedMin, since a lagging reading of the
	// catalog may not show its row yet, and at most for departedMax.
	departedMin = 10 * time.Second
	departedMax = 24 * time.Hour
	// forgetAfter is how long an entry may be listed without its file before it is
	// taken to come from Consul's configuration, not to be half-way through a wipe.
	forgetAfter = 10 * time.Second
	// restoreFor is how long regkeep tries to restore a lost entry.
	restoreFor = time.Hour
)

// journal brings the intent log up to date with a reading, and copies what the
// plan needs from it into the snapshot.
func (p *pass) journal(s *snapshot, next sinceMap) {
	p.journalTokens(s)
	if s.local.files != nil {
		p.journalEntries(s, next)
		s.records = p.Log.Entries.All()
	}
	s.local.departed = map[registry.Key]bool{}
	s.departures = p.Log.Departed.All()
	for key, at := range s.departures {
		switch age := s.now.Sub(at); {
		case s.local.knows(key):
			p.Log.Departed.Delete(key)
		case age > departedMax, age > departedMin && s.catalog != nil && !s.catalog.Has(key):
			p.Log.Departed.Expire(key)
		default:
			s.local.departed[key.Folded()] = true
		}
	}
	s.applied, s.tombstones = p.Log.Declared.All(), p.Log.Tombstones.All()
}

func (p *pass) journalTokens(s *snapshot) {
	for _, token := range p.in.Held {
		if _, ok := p.Log.Held.Get(token.Fingerprint()); !ok && !token.IsZero() {
			p.Log.Held.Put(token.Fingerprint(), s.now)
		}
	}
	if s.held = p.Log.Held.All(); len(s.held) <= maxHeld {
		return
	}
	inUse := map[secret.Fingerprint]bool{}
	for _, record := range p.Log.Entries.All() {
		inUse[record.Token] = true
	}
	oldestFirst := slices.SortedFunc(maps.Keys(s.held), func(a, b secret.Fingerprint) int { return s.held[a].Compare(s.held[b]) })
	for _, fingerprint := range oldestFirst[:len(oldestFirst)-maxHeld] {
		if !inUse[fingerprint] {
			p.Log.Held.Expire(fingerprint)
		}
	}
}

func (p *pass) journalEntries(s *snapshot, next sinceMap) {
	records, files := p.Log.Entries.All(), s.local.files
	// The identity is read after the files: a wipe that emptied them shows here.
	identity, recorded := p.DataDir.Identity(), p.Log.Owner().DataDir
	wiped := identity.Replaces(recorded) && !p.DataDir.Copied(files)
	if identity.Serf != "" {
		p.Log.SetDataDir(identity)
	}
	if wiped && len(records) > 0 {
		p.record(intent.Event{Action: "data-dir-lost", Reason: "the Consul agent's data directory was made anew"})
	}
	p.journalFiles(s, records)
	lost := registry.Set{}
	for key, record := range records {
		if files[key] != nil {
			continue
		}
		if wiped {
			record.Lost = s.now
			p.Log.Entries.Put(key, record)
		}
		switch {
		case !record.Lost.IsZero():
			if e, err := registry.ParseEntry(key.Kind, record.Definition); err == nil && s.now.Sub(record.Lost) < restoreFor {
				lost[key] = e
			} else {
				p.Log.Entries.Expire(key)
			}
		case identity.Serf == "": // a wipe is under way
		case len(s.local.broken) > 0 && s.local.agent.Has(key): // its file may be the broken one
		case !s.local.agent.Has(key):
			p.Log.Entries.Delete(key)
			p.Log.Departed.Put(key, s.now)
		case s.now.Sub(p.since.carry(next, task{actForget, key}, s.now)) > forgetAfter:
			p.Log.Entries.Delete(key)
		}
	}
	// A lost entry has no token any more. Its fingerprint decides its scope.
	for _, u := range lost.Units(s.self.MarksSidecars()) {
		if p.worthRestoring(s, u, records) {
			s.lost = append(s.lost, u)
			continue
		}
		for _, e := range u.Entries() {
			p.Log.Entries.Delete(e.Key)
		}
	}
}

// journalFiles records each file that differs from its record.
func (p *pass) journalFiles(s *snapshot, records map[registry.Key]intent.Record) {
	// What changed since the last run may be that run's own moves, if it could not
	// write the log. Everything on such a token is in doubt, also what has no record.
	unexplained := map[secret.Token]bool{}
	for key, e := range s.local.files {
		if _, held := s.held[records[key].Token]; held && !p.journaled && !s.isHeld(e.Token) {
			unexplained[e.Token] = true
		}
	}
	p.journaled = true
	for key, e := range s.local.files {
		old, known := records[key]
		record := intent.Record{Definition: e.Definition, Token: s.fingerprint(e.Token), Unexplained: unexplained[e.Token]}
		switch {
		case !known:
		case old.Token != record.Token:
			record.Moved = e.Written
		case old.Lost.IsZero() && bytes.Equal(old.Definition, e.Definition) && (!old.Unexplained || !e.Written.After(old.Moved)):
			continue
		default:
			record.Moved = old.Moved
		}
		if record.Unexplained {
			record.Moved = e.Written // a later write is the owner's, and ends the doubt
		}
		p.Log.Entries.Put(key, record)
	}
}

// listFromFiles reports the entries while no token can read the agent. Those on
// regkeep's tokens are stranded; nothing is known of the others.
func (p *pass) listFromFiles() {
	if p.reader.files == nil || p.in.Registration != nil || p.in.Cleanup != nil {
		return
	}
	contents, err := p.reader.files.Read()
	if err != nil {
		p.problem(codeDataDir, err)
		return
	}
	for key, e := range contents.Entries {
		_, held := p.Log.Held.Get(e.Token.Fingerprint())
		held = held || !e.Token.IsZero() && slices.Contains(p.in.Held, e.Token)
		if e.ServiceID != "" || e.Maintenance || !held && !p.probes.standing[e.Token].dead {
			continue
		}
		status := EntryStatus{
			Key: key, Name: e.Name, Origin: OriginAdopted, State: StateStranded, Token: e.Token.Fingerprint(),
			InScope: (held || p.Rules.Adopt.Match(key.ID)) && !p.Rules.Exclude.Match(key.ID),
			Detail:  "its token is dead or unconfirmed, and there is no valid registration token to move it to",
		}
		if _, declared := p.Log.Declared.Get(key); declared {
			status.Origin = OriginDeclared
		}
		if p.Rules.Exclude.Match(key.ID) {
			status.State = StateExcluded
		}
		p.report.Entries = append(p.report.Entries, status)
	}
	slices.SortFunc(p.report.Entries, func(a, b EntryStatus) int { return a.Compare(b.Key) })
}

// record adds to the history and to the daemon's own log.
func (r *Reconciler) record(event intent.Event) {
	r.Log.Append(event)
	r.Logger.Info("action", "action", event.Action, "kind", event.Kind, "id", event.ID, "reason", event.Reason)
}
