package tokens

import "regkeep/tokens/secret"

// SourceKinds lists the kinds of source that the settings can name.
func SourceKinds() []*SourceKind {
	return []*SourceKind{
		&fileKind,
		&vaultKind,
		&loginKind,
	}
}

// SourceKind is all that the rest of regkeep knows of a kind of source. Its keys, flags, help and
// checks are made from this.
type SourceKind struct {
	// Keys are given all together, or not at all.
	Keys   []SourceKey
	Issuer IssuerKind
	open   func(role string, args []string, issuers Issuers) Source
}

// SourceKey is a key of a token block.
type SourceKey struct {
	Name string // as a flag spells it
	// In Help, {name} stands for the token's name, and a word in backquotes names the flag's argument.
	Help   string
	What   string // what to name, if it is missing beside the kind's other keys
	IsFile bool
	Check  func(value string) error // may be nil; its error goes on a sentence that begins with the value
}

// IssuerKind says who replaces and revokes a source's tokens.
type IssuerKind int

// The kinds of issuer.
const (
	NoIssuer IssuerKind = iota
	ByVault
	ByConsul
)

// Issuers mint, renew and revoke the tokens that have leases.
type Issuers struct {
	Vault  *Vault // nil if no login is needed
	Consul *ConsulAuth
}

// Origin is what the settings say of one name's source.
type Origin struct {
	Kind *SourceKind // nil if they name none
	Args []string    // the value of each of Kind.Keys
	// Given is the token of CONSUL_HTTP_TOKEN, which serves if there is no Kind.
	Given secret.Token
}

// HasSource is false for a cluster without ACLs.
func (o Origin) HasSource() bool { return o.Kind != nil || !o.Given.IsZero() }

// Leased reports whether regkeep itself replaces and revokes the tokens.
func (o Origin) Leased() bool { return o.Kind != nil && o.Kind.Issuer != NoIssuer }

// Issued reports whether the tokens' leases are from that issuer.
func (o Origin) Issued(by IssuerKind) bool { return o.Leased() && o.Kind.Issuer == by }

// Source returns where the tokens of a role come from. A block with a token for each service has none.
func (o Origin) Source(role string, issuers Issuers) Source {
	switch {
	case o.Kind != nil:
		return o.Kind.open(role, o.Args, issuers)
	case o.Given.IsZero():
		return Static("none", o.Given)
	}
	return Static("CONSUL_HTTP_TOKEN", o.Given)
}
