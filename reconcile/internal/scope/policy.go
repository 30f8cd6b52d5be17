// Package scope decides which entries regkeep answers for, and which token each
// belongs on. No other package decides that. It is pure.
package scope

import (
	"cmp"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

// Policy is all that scope is decided from.
type Policy struct {
	Rules
	// Current is the registration token. It is nil while there is no valid one, and
	// the zero token with ACLs off.
	Current *secret.Token
	// Held has each token that regkeep has or had, and since when.
	Held map[secret.Fingerprint]time.Time
	// Declared has the entries of the services directory, and their parts.
	Declared map[registry.Key]bool
}

// Assignment says where a unit belongs.
type Assignment struct {
	// Token is the token to write the unit under. It is nil while there is no valid one.
	Token *secret.Token
	// Excluded is set if -exclude matches any part. Nothing of the unit is then written.
	Excluded bool
	// Own is set if the service is declared or on one of regkeep's tokens.
	Own bool
	// Whole is set if all parts are in scope: the service is Own, or -adopt matches it.
	Whole bool
	// parts are in scope by themselves.
	parts []registry.Key
}

// Covers reports whether one part of the unit is in scope.
func (a Assignment) Covers(key registry.Key) bool { return a.Whole || slices.Contains(a.parts, key) }

// Assign decides on a stored unit. The service decides for its checks and its sidecar.
func (p Policy) Assign(u *registry.Unit) Assignment {
	return p.assign(u, func(e *registry.Entry) secret.Fingerprint { return e.Token.Fingerprint() })
}

// AssignLost decides on a unit from the intent log, which has only the fingerprint of its token.
func (p Policy) AssignLost(u *registry.Unit, token secret.Fingerprint) Assignment {
	return p.assign(u, func(*registry.Entry) secret.Fingerprint { return token })
}

func (p Policy) assign(u *registry.Unit, tokenOf func(*registry.Entry) secret.Fingerprint) Assignment {
	a := Assignment{Token: p.TokenFor(u.Head.Key)}
	entries := u.Entries()
	a.Excluded = slices.ContainsFunc(entries, func(e *registry.Entry) bool { return p.Exclude.Match(e.ID, e.Owner()) })
	if a.Excluded {
		return a
	}
	a.Own = p.Holds(tokenOf(u.Head)) || p.Declared[u.Head.Key]
	a.Whole = a.Own || p.Adopt.Match(u.Head.ID, u.Head.Owner())
	for _, e := range entries {
		if !a.Whole && (p.Holds(tokenOf(e)) || p.Adopt.Match(e.ID, e.Owner())) {
			a.parts = append(a.parts, e.Key)
		}
	}
	return a
}

// TokenFor returns the token that an entry is written under, or nil while there is no
// valid one. There is one registration token, so it is the same for every entry.
func (p Policy) TokenFor(registry.Key) *secret.Token { return p.Current }

// Holds reports whether regkeep has or had a token.
func (p Policy) Holds(token secret.Fingerprint) bool {
	_, held := p.Held[token]
	return held
}

// InPlace reports whether a stored entry is on the token that it belongs on.
func (p Policy) InPlace(e *registry.Entry) bool {
	token := p.TokenFor(e.Key)
	return token != nil && e.Token == *token
}

// Registered reports whether a stored entry may be regkeep's own registration. If not,
// another owner has taken its ID.
func (p Policy) Registered(e *registry.Entry) bool {
	return p.InPlace(e) || p.Holds(e.Token.Fingerprint())
}

// AdoptGlob is the -adopt pattern to suggest for an entry. Nomad's IDs change with every allocation.
func AdoptGlob(e *registry.Entry) string {
	id := cmp.Or(e.Owner(), e.ID)
	if nomad.Owns(id) {
		return "_nomad-*"
	}
	return id
}
