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
	if s.local.files != nil {
		p.journalEntries(s, next)
	}
	s.local.departed = map[registry.Key]bool{}
	for key, at := range p.Log.Departed.All() {
		switch age := s.now.Sub(at); {
		case s.local.knows(key):
			p.Log.Departed.Delete(key)
		case age > departedMax, age > departedMin && s.catalog != nil && !s.catalog.Has(key):
			p.Log.Departed.Expire(key)
		default:
			s.local.departed[key.Folded()] = true
		}
	}
	p.journalTokens(s)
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
	for key, e := range files {
		fingerprint := e.Token.Fingerprint()
		if old, ok := records[key]; !ok || old.Token != fingerprint || !old.Lost.IsZero() || !bytes.Equal(old.Definition, e.Definition) {
			p.Log.Entries.Put(key, intent.Record{Definition: e.Definition, Token: fingerprint})
		}
	}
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

// record adds to the history and to the daemon's own log.
func (r *Reconciler) record(event intent.Event) {
	r.Log.Append(event)
	r.Logger.Info("action", "action", event.Action, "kind", event.Kind, "id", event.ID, "reason", event.Reason)
}
