package tokens

import (
	"context"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/secret"
)

// Static returns a source of one fixed token; name says where it came from.
// The zero token, for a cluster without ACLs, is ready at once and is never
// verified.
func Static(name string, token secret.Token) Source { return staticSource{name, token} }

type staticSource struct {
	label string
	token secret.Token
}

func (s staticSource) name() string                                { return s.label }
func (staticSource) issuer() issuer                                { return nil }
func (staticSource) watch(context.Context, func())                 {}
func (s staticSource) obtain(context.Context) (lease.Lease, error) { return unleased(s.token), nil }

// tokenless reports whether the source stands for a cluster without ACLs.
func tokenless(source Source) bool {
	s, ok := source.(staticSource)
	return ok && s.token.IsZero()
}
