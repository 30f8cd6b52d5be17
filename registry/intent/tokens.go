package intent

import (
	"time"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// Hold records that a token is, or was, the one of a name. It changes nothing if the log says so already.
func (l *Log) Hold(token secret.Fingerprint, role string) {
	_, held := l.Held.Get(token)
	switch named, _ := l.Named.Get(token); {
	case role == registry.RegistrationRole && !held:
		l.Held.Put(token, time.Now())
		l.Named.Delete(token)
	case role != registry.RegistrationRole && named.Role != role:
		l.Named.Put(token, Holder{Role: role, Since: time.Now()})
		l.Held.Delete(token)
	}
}

// Holders returns every token that regkeep has or had.
func (l *Log) Holders() map[secret.Fingerprint]Holder {
	holders := l.Named.All()
	for token, since := range l.Held.All() {
		holders[token] = Holder{Role: registry.RegistrationRole, Since: since}
	}
	return holders
}

// Accessor is the name by which Consul and Vault show a token. It is no secret.
type Accessor struct {
	ID      string    `json:"id"`
	Learned time.Time `json:"learned"`
}

// NoteAccessor records a token's accessor. It causes no write by itself.
func (l *Log) NoteAccessor(token secret.Fingerprint, id string) {
	if l.AccessorOf(token) != id {
		l.Accessors.Note(token, Accessor{ID: id, Learned: time.Now()})
	}
}

// AccessorOf returns "" for a token that was never seen alive.
func (l *Log) AccessorOf(token secret.Fingerprint) string {
	accessor, _ := l.Accessors.Get(token)
	return accessor.ID
}

// ForgetAccessors drops those learned over an hour ago, unless regkeep has held the
// token or it is in use.
func (l *Log) ForgetAccessors(inUse func(secret.Fingerprint) bool) {
	held := l.Holders()
	for token, accessor := range l.Accessors.All() {
		if _, wasHeld := held[token]; !wasHeld && !inUse(token) && time.Since(accessor.Learned) > time.Hour {
			l.Accessors.Expire(token)
		}
	}
}
