package intentlog

import (
	"maps"
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// maxHeld bounds the fingerprints kept of tokens that no entry is on.
const maxHeld = 1000

// SyncTokens records the name of each token that regkeep holds, and returns all that it has held.
func SyncTokens(log *intent.Log, roles map[secret.Token]string) map[secret.Fingerprint]intent.Holder {
	keep := map[secret.Fingerprint]bool{}
	for token, role := range roles {
		keep[token.Fingerprint()] = true
		log.Hold(token.Fingerprint(), role)
	}
	held := log.Holders()
	if len(held) <= maxHeld {
		return held
	}
	for _, record := range log.Entries.All() {
		keep[record.Token] = true
	}
	oldestFirst := slices.SortedFunc(maps.Keys(held), func(a, b secret.Fingerprint) int { return held[a].Since.Compare(held[b].Since) })
	for _, fingerprint := range oldestFirst[:len(oldestFirst)-maxHeld] {
		if !keep[fingerprint] {
			log.Held.Expire(fingerprint)
			log.Named.Expire(fingerprint)
		}
	}
	return held
}

// Evictions returns those that are in force, given a reading of the whole node. One ends when
// its entry has gone, so that nobody can register that ID anew and be moved in its place.
func Evictions(log *intent.Log, seen *node.Observation) map[registry.Key]intent.Eviction {
	evictions := log.Evictions.All()
	for key, eviction := range evictions {
		if seen.Now.After(eviction.Until) || seen.Local.Files[key] == nil {
			log.Evictions.Delete(key)
			delete(evictions, key)
		}
	}
	return evictions
}

// keepMovedFor is how long a withdrawal keeps the definitions of entries that have left its token.
const keepMovedFor = time.Hour

// outdate is told that an entry has changed, or with a nil entry that it is gone. A withdrawn
// token must not bring back what was there before. What that token itself writes outdates nothing.
func (s *Syncer) outdate(key registry.Key, e *registry.Entry) {
	for token, w := range s.Log.Withdrawn.All() {
		if _, has := w.Before[key.String()]; has && (e == nil || e.Token.Fingerprint() != token && !w.Predates(e)) {
			s.Log.Withdrawn.Put(token, w.Without(key))
		}
	}
}

// forgetTokens drops what the log knows of tokens that no entry is on. Of the withdrawals it
// keeps the latest maxHeld, since a restored snapshot can revive a token.
func (s *Syncer) forgetTokens(now time.Time) {
	used := map[secret.Fingerprint]bool{}
	for _, record := range s.Log.Entries.All() {
		used[record.Token] = true
	}
	for token := range s.Log.Rights.All() {
		if !used[token] {
			s.Log.Rights.Expire(token)
		}
	}
	all := s.Log.Withdrawn.All()
	newestFirst := func(a, b secret.Fingerprint) int { return all[b].At.Compare(all[a].At) }
	for i, token := range slices.SortedFunc(maps.Keys(all), newestFirst) {
		switch w := all[token]; {
		case used[token]:
		case i >= maxHeld:
			s.Log.Withdrawn.Expire(token)
		case len(w.Before) > 0 && now.Sub(w.At) > keepMovedFor:
			w.Before = nil
			s.Log.Withdrawn.Note(token, w)
		}
	}
}
