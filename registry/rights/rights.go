// Package rights has the one rule on lending. regkeep often uses one party's token for what
// another party wrote or sent, and each place that does so asks Check first:
//
//	The entry or request ends with no right that its own token lacked,
//	unless the operator's settings say so by name.
//
// The package is pure. Its callers gather the facts, and what they do not know grants nothing:
// every zero value is the one that lends least. docs/security.md lists the callers.
package rights

import (
	"errors"
	"fmt"
	"slices"

	"regkeep/registry/consul"
)

// Party is whoever wrote an entry or sent a request, as far as its own credential shows.
type Party struct {
	// Name is the name of regkeep's that its token belongs to, or "" if the token is someone else's.
	Name string
	// Had lists the rights that its own token was seen to have: Consul said so when it was asked,
	// or accepted a write that needs them.
	Had []consul.Right
	// Granted lists the names whose tokens the operator has given to this very party: by a
	// services directory, a gateway key, a service's name in a token block, or a command.
	Granted []string
	// Withdrawn is set if the operator had withdrawn its credential when it wrote or asked.
	Withdrawn bool
}

// Lender is the token that regkeep would use.
type Lender struct {
	// Name is "" for a token that has none, such as an operator's.
	Name string
	// Lasting is set for a token that the daemon keeps, and replaces under the entries on it.
	// A command's token is only borrowed for its run.
	Lasting bool
}

// Loan is one use of a lender's token for a party.
type Loan struct {
	Party  Party
	Lender Lender
	// Uses lists every right that the entry or request would use with the lender's token.
	// A loan that lists none is taken to use all of them.
	Uses []consul.Right
	// Stored is set if the agent would keep the token, as it does for each registration.
	Stored bool
}

// The reasons for which Check refuses a loan, besides a *LacksError.
var (
	// ErrWithdrawn is returned for a party whose credential was withdrawn, whatever else holds.
	ErrWithdrawn = errors.New("its own credential has been withdrawn")
	// ErrBorrowed is returned if the agent would keep a token that was only borrowed.
	ErrBorrowed = errors.New("the agent would keep a token that this command has only borrowed")
	// ErrNotGranted is returned if a party would get the whole of a token that it was not given.
	ErrNotGranted = errors.New("the settings do not give it that token")
)

// LacksError is returned if a party would gain a right.
type LacksError struct{ Right consul.Right }

func (e *LacksError) Error() string {
	return fmt.Sprintf("its own token was not seen to have %s", e.Right.Rule())
}

// Check returns nil if the loan may be made.
func Check(l Loan) error {
	named := l.Lender.Name != ""
	switch {
	case l.Party.Withdrawn:
		return ErrWithdrawn
	case l.Stored && !l.Lender.Lasting:
		return ErrBorrowed
	case named && l.Party.Name == l.Lender.Name, named && slices.Contains(l.Party.Granted, l.Lender.Name):
		return nil
	case len(l.Uses) == 0:
		return ErrNotGranted
	}
	for _, right := range l.Uses {
		if !slices.ContainsFunc(l.Party.Had, func(had consul.Right) bool { return covers(had, right) }) {
			return &LacksError{right}
		}
	}
	return nil
}

// covers allows for the one thing that Consul implies: whoever may write may read.
func covers(had, wanted consul.Right) bool {
	if had.Access == "write" && wanted.Access == "read" {
		wanted.Access = "write"
	}
	return had == wanted
}
