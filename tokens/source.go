package tokens

import (
	"context"
	"fmt"
	"time"

	"regkeep/tokens/secret"
)

// Source is where a role's tokens come from: File, Static or Vault.Creds.
type Source interface {
	// name is for people, and tells whether a stored token came from here.
	name() string
	// obtain reads the token. From Vault, every call mints a new one.
	obtain(ctx context.Context) (*held, error)
	// watch calls changed whenever there is reason to look again, until ctx ends.
	watch(ctx context.Context, changed func())
	// vault returns nil if the tokens have no leases.
	vault() *Vault
}

// File returns a source that follows a file which someone else keeps current.
func File(path string) Source { return fileSource(path) }

type fileSource string

func (f fileSource) name() string { return "file " + string(f) }
func (fileSource) vault() *Vault  { return nil }

func (f fileSource) watch(ctx context.Context, changed func()) { watchFile(ctx, string(f), changed) }

func (f fileSource) obtain(context.Context) (*held, error) {
	token, err := secret.ReadFile(string(f))
	if err != nil {
		return nil, fmt.Errorf("cannot read the token file: %w; put a Consul token there, readable by this user", err)
	}
	return unleased(f, token), nil
}

// Static returns a source of one fixed token; name says where it came from.
// The zero token, for a cluster without ACLs, is ready at once and is never
// verified.
func Static(name string, token secret.Token) Source { return staticSource{name, token} }

type staticSource struct {
	label string
	token secret.Token
}

func (s staticSource) name() string                          { return s.label }
func (staticSource) vault() *Vault                           { return nil }
func (staticSource) watch(context.Context, func())           {}
func (s staticSource) obtain(context.Context) (*held, error) { return unleased(s, s.token), nil }

func tokenless(source Source) bool {
	s, ok := source.(staticSource)
	return ok && s.token.IsZero()
}

func unleased(source Source, token secret.Token) *held {
	now := time.Now()
	return &held{Token: plain{token}, Source: source.name(), Term: term{Start: now, Renewed: now}, Reason: "read from " + source.name()}
}
