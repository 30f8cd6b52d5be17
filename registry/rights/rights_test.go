package rights

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"regkeep/registry/consul"
)

func some[T any](random *rand.Rand, all ...T) []T {
	return slices.DeleteFunc(slices.Clone(all), func(T) bool { return random.IntN(2) == 0 })
}

func randomLoan(random *rand.Rand) Loan {
	var all []consul.Right
	for _, service := range []string{"web", "db"} {
		for _, access := range []string{"read", "write"} {
			all = append(all, consul.Right{Resource: "service", Segment: service, Access: access})
		}
	}
	names := []string{"", "red", "blue"}
	return Loan{
		Party: Party{
			Name: names[random.IntN(3)], Had: some(random, all...), Granted: some(random, names...),
			Withdrawn: random.IntN(8) == 0,
		},
		Lender: Lender{Name: names[random.IntN(3)], Lasting: random.IntN(4) > 0},
		Uses:   some(random, all...), Stored: random.IntN(2) == 0,
	}
}

func forManyLoans(t *testing.T, property func(l Loan, random *rand.Rand) bool) {
	t.Helper()
	random := rand.New(rand.NewPCG(1, 2))
	for range 20000 {
		if l := randomLoan(random); !property(l, random) {
			t.Fatalf("it does not hold for %+v, which gives: %v", l, Check(l))
		}
	}
}

// gains works out by itself whether the party could do more than before.
func gains(l Loan) bool {
	could := map[[2]string]bool{}
	for _, had := range l.Party.Had {
		could[[2]string{had.Segment, had.Access}], could[[2]string{had.Segment, "read"}] = true, true
	}
	isNew := func(r consul.Right) bool { return !could[[2]string{r.Segment, r.Access}] }
	return len(l.Uses) == 0 || slices.ContainsFunc(l.Uses, isNew)
}

func TestARightIsGainedOnlyByName(t *testing.T) {
	forManyLoans(t, func(l Loan, _ *rand.Rand) bool {
		name := l.Lender.Name
		byName := name != "" && (l.Party.Name == name || slices.Contains(l.Party.Granted, name))
		barred := l.Party.Withdrawn || l.Stored && !l.Lender.Lasting
		return (Check(l) == nil) == (!barred && (byName || !gains(l)))
	})
}

func TestAWithdrawnCredentialGetsNothing(t *testing.T) {
	forManyLoans(t, func(l Loan, _ *rand.Rand) bool {
		l.Party.Withdrawn = true
		return errors.Is(Check(l), ErrWithdrawn)
	})
}

func TestTheAgentNeverKeepsABorrowedToken(t *testing.T) {
	forManyLoans(t, func(l Loan, _ *rand.Rand) bool {
		l.Stored, l.Lender.Lasting = true, false
		return Check(l) != nil
	})
}

func TestKnowingLessNeverLendsMore(t *testing.T) {
	forManyLoans(t, func(l Loan, random *rand.Rand) bool {
		less := l
		less.Party.Had, less.Party.Granted = some(random, l.Party.Had...), some(random, l.Party.Granted...)
		less.Party.Name = []string{"", l.Party.Name}[random.IntN(2)]
		return Check(l) == nil || Check(less) != nil
	})
}
