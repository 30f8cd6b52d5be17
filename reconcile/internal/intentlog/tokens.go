package intentlog

import (
	"maps"
	"slices"
	"time"

	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// maxHeld bounds the fingerprints kept of tokens that no entry is on.
const maxHeld = 1000

// SyncTokens records that regkeep holds the tokens, and returns all that it has held.
func SyncTokens(log *intent.Log, tokens []secret.Token) map[secret.Fingerprint]time.Time {
	for _, token := range tokens {
		if _, known := log.Held.Get(token.Fingerprint()); !known && !token.IsZero() {
			log.Held.Put(token.Fingerprint(), time.Now())
		}
	}
	held := log.Held.All()
	if len(held) <= maxHeld {
		return held
	}
	inUse := map[secret.Fingerprint]bool{}
	for _, record := range log.Entries.All() {
		inUse[record.Token] = true
	}
	oldestFirst := slices.SortedFunc(maps.Keys(held), func(a, b secret.Fingerprint) int { return held[a].Compare(held[b]) })
	for _, fingerprint := range oldestFirst[:len(oldestFirst)-maxHeld] {
		if !inUse[fingerprint] {
			log.Held.Expire(fingerprint)
		}
	}
	return held
}
