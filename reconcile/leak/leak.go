// Package leak decides which Consul tokens nothing can be using. It is pure.
//
// A token is leaked, or unchecked, or none of regkeep's business. Only positive evidence makes it
// leaked, and a list that may not be whole is none. Less knowledge never makes more tokens leaked.
// docs/cleanup.md has each condition with its reason.
package leak

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"regkeep/reconcile/scope"
	"regkeep/registry/consul"
)

// Kind says what made a token.
type Kind string

// The kinds. Only the first two can be leaked.
const (
	LeakedLogin Kind = "leaked-login" // Nomad's login
	Leaseless   Kind = "leaseless"    // a Consul secrets engine of Vault
	OtherLogin  Kind = "other-login"
	Management  Kind = "management"
	Restored    Kind = "restored" // regkeep undo
	Manual      Kind = "manual"
)

// RestoredMark ends the description of a token that was put back, so that it is not deleted again.
const RestoredMark = " (put back by regkeep undo)"

// Finding is how a token stands.
type Finding int

// The findings.
const (
	// NotOurs is a token that a person made, or another system's login.
	NotOurs Finding = iota
	// MayBeInUse is a token for which all was read, and the evidence does not hold.
	MayBeInUse
	// Unasked is a token that could be judged with another flag or address.
	Unasked
	// Unread is a token whose evidence a server did not give, or gave only in part.
	Unread
	Leaked
)

// Verdict is the judgement of one token.
type Verdict struct {
	Token   *consul.Token
	Kind    Kind
	Finding Finding
	// Name is that of its service, task or Vault role.
	Name string
	// Reason is the evidence, or why there is none. Many tokens share one, so it has no detail of any.
	Reason string
}

// Gap is why something is not known. Its Finding is Unasked or Unread.
type Gap struct {
	Finding Finding
	Reason  string
}

// Facts is one reading. The tokens were listed before the rest was read, so whatever
// holds one of them existed by then.
type Facts struct {
	consul.TokenList
	MinAge time.Duration
	Rules  scope.Rules
	// Own is the accessor of the token that does the reading.
	Own string
	// Logins is nil, and NoLogins says why, unless every list in it is whole. Likewise Leases.
	Logins   *Logins
	NoLogins Gap
	Leases   *Leases
	NoLeases Gap
}

// Judge returns a verdict for each token but the anonymous one, in their order.
func Judge(f Facts) []Verdict {
	logins, leases := newLoginJudge(f), newLeaseJudge(f)
	tooYoung := fmt.Sprintf("it is younger than -min-age %s", f.MinAge)
	verdicts := make([]Verdict, 0, len(f.Tokens))
	for i := range f.Tokens {
		t := &f.Tokens[i]
		v := Verdict{Token: t, Kind: otherKind(t)}
		if login, ok := ParseLogin(t); ok {
			v.Kind, v.Name = LeakedLogin, login.Name
			v.Finding, v.Reason = logins.judge(t, login)
		} else if mint, ok := ParseMint(t); ok {
			v.Kind, v.Name = Leaseless, mint.Role
			v.Finding, v.Reason = leases.judge(t, mint)
		}
		switch {
		case t.IsAnonymous():
			continue
		case v.Finding != Leaked:
		case t.Created.IsZero() || f.Now.Sub(t.Created) < f.MinAge:
			v.Finding, v.Reason = MayBeInUse, tooYoung
		case f.Rules.Exclude.Match(t.Accessor, v.Name):
			v.Finding, v.Reason = MayBeInUse, "-exclude matches it"
		case t.Accessor == f.Own:
			v.Finding, v.Reason = MayBeInUse, "this command runs with it"
		}
		verdicts = append(verdicts, v)
	}
	return verdicts
}

func otherKind(t *consul.Token) Kind {
	switch {
	case t.AuthMethod != "":
		return OtherLogin
	case strings.HasSuffix(t.Description, RestoredMark):
		return Restored
	case t.IsManagement():
		return Management
	}
	return Manual
}

// verdict takes the zero Gap for one that nobody has explained.
func (g Gap) verdict() (Finding, string) {
	if g.Finding == Unasked {
		return Unasked, g.Reason
	}
	return Unread, cmp.Or(g.Reason, "its evidence was not read")
}
