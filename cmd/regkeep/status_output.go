package main

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"regkeep/agent/control"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/tokens/problem"
)

// Without -all, status shows at most this many causes of one kind, and this many tokens.
const mostCauses, mostTokens = 3, 8

// concern is one cause that needs a look, with all that it affects.
type concern struct {
	kind string
	// cause is alike for messages that differ only in their subject.
	cause    string
	message  string
	subjects []string
	// step is the next step if the message names none.
	step string
}

func printStatus(p printer, s *control.Status, all bool) {
	concerns, node := concernsOf(s), cmp.Or(s.Node, "this node")
	switch {
	case len(concerns) > 0:
		p.verdict(true, false, "%s a look on %s.", counted(len(concerns), "thing needs", "things need"), node)
	case !s.Ready:
		p.verdict(false, true, "regkeep is not ready yet on %s; try again in a few seconds.", node)
	default:
		p.verdict(false, false, "nothing is wrong on %s.", node)
	}
	for _, ofKind := range groupBy(concerns, func(c concern) string { return c.kind }) {
		for i, c := range ofKind {
			if i == mostCauses && !all {
				p.line("\n%s: %s more; -all shows them.", c.kind, strconv.Itoa(len(ofKind)-i))
				break
			}
			printConcern(p, c)
		}
	}
	printSummary(p, s)
	if all {
		printEverything(p, s)
	} else {
		printSomeTokens(p, s.Tokens)
	}
}

func concernsOf(s *control.Status) (concerns []concern) {
	var each []concern
	for _, one := range s.Problems {
		each = append(each, concernOfProblem(one))
	}
	for _, e := range s.Entries {
		if s.NeedsLook(e) {
			step := "run regkeep doctor"
			if s.DryRun && e.State == report.StateMoving {
				step = "start the daemon without dry_run, and it moves them"
			}
			each = append(each, concern{string(e.State), e.Detail, e.Detail, []string{e.String()}, step})
		}
	}
	for _, o := range s.Orphans {
		if o.Result != orphan.Waiting {
			message := string(o.Result) + ": " + withDetail(o.Evidence, o.Detail)
			subject := []string{orphanSubject(o.ServiceID, o.CheckID)}
			each = append(each, concern{"orphan", message, message, subject, "check the evidence, and run regkeep cleanup -apply"})
		}
	}
	for _, alike := range groupBy(each, func(c concern) [2]string { return [2]string{c.kind, c.cause} }) {
		first := alike[0]
		for _, other := range alike[1:] {
			if len(other.subjects) > 0 && !slices.Contains(first.subjects, other.subjects[0]) {
				first.subjects = append(first.subjects, other.subjects...)
			}
		}
		concerns = append(concerns, first)
	}
	return concerns
}

func concernOfProblem(one problem.Problem) concern {
	message := strings.TrimPrefix(one.Message, fmt.Sprintf("token %q: ", one.Role))
	c := concern{kind: string(one.Code), cause: message, message: message}
	// A message that begins so says what was tried, and then why that failed.
	if tried, why, _ := strings.Cut(message, ": "); strings.HasPrefix(tried, "cannot ") && why != "" {
		c.cause = why
	}
	if one.Role != "" {
		c.subjects = []string{"token " + one.Role}
	}
	for _, kind := range problem.Kinds() {
		if kind.Code == one.Code {
			c.step = kind.Remedy
		}
	}
	return c
}

func printConcern(p printer, c concern) {
	const mostSubjects = 3
	heading := strings.Join(c.subjects[:min(len(c.subjects), mostSubjects)], ", ")
	if more := len(c.subjects) - mostSubjects; more > 0 {
		heading += fmt.Sprintf(" and %d more", more)
	}
	p.paragraph("%s", strings.TrimSuffix(c.kind+": "+heading, ": "))
	trouble, step := splitStep(c.message)
	p.wrap(2, "%s", trouble)
	if step := cmp.Or(step, c.step); step != "" {
		p.next(2, step)
	}
}

// statement matches a clause that begins with its subject. A step begins with a verb, a condition or a command.
var statement = regexp.MustCompile(`^(the|a|an|it|its|they|this|no|nothing|only|absent|moves|leases|Consul|Vault|Nomad)\b`)

// splitStep cuts a message before its last clause that is not a statement. step is empty if it has none.
func splitStep(message string) (trouble, step string) {
	clauses := strings.Split(message, "; ")
	for i := len(clauses) - 1; i > 0; i-- {
		if !statement.MatchString(clauses[i]) {
			return strings.Join(clauses[:i], "; "), strings.Join(clauses[i:], "; ")
		}
	}
	return message, ""
}

func printSummary(p printer, s *control.Status) {
	p.line("")
	state := "not ready"
	if s.Ready {
		state = "ready"
	}
	if s.Node == "" {
		p.wrap(0, "regkeep %s has not read the Consul agent yet.", s.Version)
	} else {
		p.wrap(0, "Node:    %s in %s, Consul %s, %s, last pass %s", s.Node, s.Datacenter, s.ConsulVersion, state, relative(s.LastPass))
	}
	if len(s.Entries) > 0 || s.Ready { // otherwise they may only be unread
		moving := countIf(s.Entries, func(e report.EntryStatus) bool { return e.State == report.StateMoving })
		p.line("Entries: %s", fmt.Sprintf("%d in all, %d unprotected, %d moving", len(s.Entries), s.Unprotected, moving))
	}
	if len(s.Proxies) > 0 {
		streams := countIf(s.Proxies, func(one control.ProxyStatus) bool { return one.Stream != control.NoStream })
		atRisk := countIf(s.Proxies, func(one control.ProxyStatus) bool { return one.AtRisk })
		p.line("Proxies: %s", fmt.Sprintf("%d in all, %d through the gateway, %d at risk", len(s.Proxies), streams, atRisk))
	}
	if waiting := countResults(s.Orphans, orphan.Waiting); waiting > 0 {
		p.line("Orphans: %s in their grace", strconv.Itoa(waiting))
	}
	switch {
	case s.DryRun:
		p.line("Dry run: nothing is written to Consul.")
	case !s.GC:
		p.line("-gc=false: nothing is deleted.")
	}
	if !s.Adopting && problem.DataDir.In(s.Problems) {
		p.line("Consul's data directory is not being read, so only declared services move.")
	}
}

// printSomeTokens shows first those that are dead or expired, then those with entries, then the other current ones.
func printSomeTokens(p printer, tokens []control.TokenStatus) {
	if len(tokens) == 0 {
		return
	}
	rank := func(t control.TokenStatus) int {
		switch {
		case t.State != "current" && t.State != "retiring":
			return 0
		case t.Entries > 0:
			return 1
		case t.State == "current":
			return 2
		}
		return 3
	}
	tokens = slices.SortedStableFunc(slices.Values(tokens), func(a, b control.TokenStatus) int { return rank(a) - rank(b) })
	p.line("")
	p.row("TOKEN", "STATE", "ENTRIES", "EXPIRES", "NAME")
	for _, t := range tokens[:min(len(tokens), mostTokens)] {
		p.row(string(t.Fingerprint), t.State, strconv.Itoa(t.Entries), relative(t.Expires), registry.Shorten(t.Role, screenWidth/2))
	}
	if more := len(tokens) - mostTokens; more > 0 {
		p.line("and %s more", strconv.Itoa(more))
	}
	p.line("\n-all shows every token, entry and proxy.")
}

// printEverything has each long ID in a last column, where it pads no other row.
func printEverything(p printer, s *control.Status) {
	table := func(rows int, heading ...string) {
		if rows > 0 {
			p.line("")
			p.row(heading...)
		}
	}
	table(len(s.Tokens), "TOKEN", "STATE", "ENTRIES", "EXPIRES", "NAME", "SOURCE")
	for _, t := range s.Tokens {
		p.row(string(t.Fingerprint), t.State, strconv.Itoa(t.Entries), relative(t.Expires), t.Role, t.Source)
	}
	table(len(s.Slots), "TOKEN", "NAME", "SLOT")
	for _, slot := range s.Slots {
		p.row(string(slot.Token), slot.Role, slot.Slot)
	}
	printEntries(p, s.Entries)
	table(len(s.Proxies), "TOKEN", "STREAM", "SINCE", "AT RISK", "PROXY")
	for _, proxy := range s.Proxies {
		p.row(cmp.Or(string(proxy.Token), "-"), proxy.Stream, relative(proxy.Since), strconv.FormatBool(proxy.AtRisk), proxy.ID)
	}
	accessors := accessorsOf(s)
	table(len(accessors), "TOKEN", "ITS ACCESSOR IN CONSUL")
	for _, pair := range accessors {
		p.row(pair[:]...)
	}
	printOrphans(p, s.Orphans)
}

func printEntries(p printer, entries []report.EntryStatus) {
	if len(entries) == 0 {
		return
	}
	p.line("")
	p.row("TOKEN", "STATE", "ORIGIN", "NAME", "ENTRY")
	for _, e := range entries {
		name := e.Role
		if e.Unprotected() {
			name = "(unprotected)"
		}
		p.row(cmp.Or(string(e.Token), "-"), string(e.State), e.Origin, cmp.Or(name, "-"), withDetail(e.String(), e.Detail))
	}
}

// accessorsOf pairs each token's fingerprint with the ID that Consul's own commands take.
func accessorsOf(s *control.Status) (pairs [][2]string) {
	for _, t := range s.Tokens {
		pairs = append(pairs, [2]string{string(t.Fingerprint), t.Accessor})
	}
	for _, e := range s.Entries {
		pairs = append(pairs, [2]string{string(e.Token), e.Accessor})
	}
	pairs = slices.DeleteFunc(pairs, func(pair [2]string) bool { return pair[1] == "" })
	slices.SortFunc(pairs, func(a, b [2]string) int { return cmp.Compare(a[0], b[0]) })
	return slices.Compact(pairs)
}
