package intent

import (
	"bytes"
	"encoding/json"
	"maps"
	"time"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// Withdrawal marks a token that an operator has given up as leaked. An agent goes on taking
// such a token for a while. What it writes is told from what was there before by its content,
// so neither the clock nor a file's time decides.
type Withdrawal struct {
	// Before has the definitions that were registered at that moment, by Key.String.
	// The map is replaced, never changed.
	Before map[string]json.RawMessage `json:"before,omitempty"`
	// At serves only to drop old records.
	At time.Time `json:"at"`
}

// Predates reports whether an entry is as it was before the withdrawal.
func (w Withdrawal) Predates(e *registry.Entry) bool {
	if definition, known := w.Before[e.String()]; !known || bytes.Equal(definition, e.Definition) {
		return known
	}
	was := w.Entry(e.Key)
	return was != nil && was.SameDefinition(e)
}

// Entry returns an entry as it was before the withdrawal, without its token, or nil if there was none.
func (w Withdrawal) Entry(key registry.Key) *registry.Entry {
	was, _ := registry.ParseEntry(key.Kind, w.Before[key.String()]) // it is nil with an error
	return was
}

// Without returns the withdrawal without the definition of one entry.
func (w Withdrawal) Without(key registry.Key) Withdrawal {
	w.Before = maps.Clone(w.Before)
	delete(w.Before, key.String())
	return w
}

// Withdraw records that nothing written under the tokens from now on is to be carried, and
// writes the log. files are the agent's files at this moment. The log's own records stand in for
// those that are missing or cannot be read. A token's first withdrawal stands, so a repeat changes nothing.
func (l *Log) Withdraw(files registry.Set, tokens ...secret.Fingerprint) error {
	type entryOn struct {
		*registry.Entry
		on secret.Fingerprint
	}
	holders, byRole := l.Holders(), map[string][]entryOn{}
	add := func(e *registry.Entry, on secret.Fingerprint) {
		byRole[holders[on].Role] = append(byRole[holders[on].Role], entryOn{e, on})
	}
	for _, e := range files {
		add(e, e.Token.Fingerprint())
	}
	for key, record := range l.Entries.All() {
		if files[key] != nil {
			continue
		}
		if e, err := registry.ParseEntry(key.Kind, record.Definition); err == nil {
			add(e, record.Token)
		}
	}
	for _, token := range tokens {
		if _, withdrawn := l.Withdrawn.Get(token); withdrawn {
			continue
		}
		w, role := Withdrawal{Before: map[string]json.RawMessage{}, At: time.Now()}, holders[token].Role
		for _, e := range byRole[role] {
			// An entry that has just moved may be registered again, unchanged, by an owner that is behind.
			earlier, onWithdrawn := l.Withdrawn.Get(e.on)
			if e.on == token || role != "" && (!onWithdrawn || earlier.Predates(e.Entry)) {
				w.Before[e.String()] = e.Definition
			}
		}
		l.Withdrawn.Put(token, w)
	}
	return l.Flush()
}
