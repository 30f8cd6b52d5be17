package intentlog

import (
	"maps"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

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
