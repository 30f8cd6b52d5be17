package plan

import (
	"cmp"
	"maps"
	"slices"

	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// Summary is what a plan says for the report.
type Summary struct {
	Entries []report.EntryStatus
	Uses    []Use
	// Busy is set while a write is owed that is expected to succeed.
	Busy bool

	cases []oneCase
	wants []string // roles
}

type caseKind int

const (
	unexplainedMove caseKind = iota
	readsTooLittle
	heartbeatsWillEnd
	heartbeatsStopped
	noWriter
	writtenAfterWithdrawal
)

// oneCase is one entry's share of a problem that is reported once for the node.
type oneCase struct {
	kind   caseKind
	entry  *registry.Entry
	detail string
}

// problem reports count cases of one kind, of which c is the first.
func (c oneCase) problem(count int) problem.Problem {
	e := c.entry
	switch c.kind {
	case unexplainedMove:
		return problem.New(problem.Scope, "%q (%d in all) left one of regkeep's tokens for an unknown one while the intent log was not being written, as on a full disk, and is no longer moved; "+
			"give %s, or have its owner register it again", e.ID, count, c.detail)
	case readsTooLittle:
		return problem.New(problem.Permission, "%s reads the catalog with its token and gets only a part of it: %s", e.Key, c.detail)
	case writtenAfterWithdrawal:
		return problem.New(problem.Scope, "%s (%d in all) was written under a token that had been withdrawn, "+
			"and regkeep does not publish it; deregister it, or have its owner register it again under another token",
			e.Key, count)
	case noWriter:
		return problem.New(problem.Permission, "the health of %s (%d in all) is frozen, and none of regkeep's tokens "+
			"may write it to the catalog; give one of them %s, or -exclude the service", e.Key, count, c.detail)
	case heartbeatsWillEnd:
		return problem.New(problem.Heartbeat, "%s of %q (%d in all) gets its heartbeats under a token that expires at %s; from then on they are refused, and its status is frozen; "+
			"give its owner a token that lasts: for Nomad's workload identities, set extend_workloads, or remove MaxTokenTTL from the auth method, and restart the allocation", e.Key, e.ServiceID, count, c.detail)
	default:
		return problem.New(problem.Heartbeat, "Nomad's heartbeats for %s of %q (%d in all) have stopped; if Nomad runs, its Consul token is dead, so restart it with a live one; for an extended token, point it at the gateway",
			e.Key, e.ServiceID, count)
	}
}

// Totals adds up the latest Summary of each unit. The node's has the zero key.
type Totals struct {
	summaries map[registry.Key]Summary
	unwell    map[registry.Key]bool // the units with a case, or an entry that is stranded or drifts
	entries   map[secret.Fingerprint]int
	waiting   map[secret.Fingerprint]int
	wanted    map[string]int
	busy      int
}

// NewTotals returns the totals of no unit.
func NewTotals() *Totals {
	return &Totals{
		summaries: map[registry.Key]Summary{}, unwell: map[registry.Key]bool{},
		entries: map[secret.Fingerprint]int{}, waiting: map[secret.Fingerprint]int{}, wanted: map[string]int{},
	}
}

// Set replaces a unit's summary, and returns the tokens that fewer of its entries need now.
func (t *Totals) Set(unit registry.Key, s Summary) (left []secret.Fingerprint) {
	old := t.summaries[unit]
	for _, use := range old.Uses {
		stays := func(now Use) bool { return now.Token == use.Token && now.Entries >= use.Entries }
		if use.Entries > 0 && !slices.ContainsFunc(s.Uses, stays) {
			left = append(left, use.Token)
		}
	}
	t.add(old, -1)
	t.add(s, 1)
	t.summaries[unit] = s
	if len(s.Entries)+len(s.Uses)+len(s.wants) == 0 && !s.Busy {
		delete(t.summaries, unit)
	}
	delete(t.unwell, unit)
	if len(s.cases) > 0 || slices.ContainsFunc(s.Entries, isUnwell) {
		t.unwell[unit] = true
	}
	return left
}

func isUnwell(e report.EntryStatus) bool {
	return e.State == report.StateStranded || e.State == report.StateDrift
}

func (t *Totals) add(s Summary, sign int) {
	if s.Busy {
		t.busy += sign
	}
	for _, use := range s.Uses {
		addCount(t.entries, use.Token, sign*use.Entries)
		addCount(t.waiting, use.Token, sign*use.Waiting)
	}
	for _, role := range s.wants {
		addCount(t.wanted, role, sign)
	}
}

func addCount[K comparable](counts map[K]int, key K, n int) {
	counts[key] += n
	if counts[key] == 0 {
		delete(counts, key)
	}
}

// Wanted lists the roles that any plan needs a token of, on demand.
func (t *Totals) Wanted() []string { return slices.Collect(maps.Keys(t.wanted)) }

// Busy reports whether any Summary is Busy.
func (t *Totals) Busy() bool { return t.busy > 0 }

// Well reports whether no entry is stranded, drifts or has a problem.
func (t *Totals) Well() bool { return len(t.unwell) == 0 }

// Uses returns copies of the counts of Use, by token.
func (t *Totals) Uses() (entries, waiting map[secret.Fingerprint]int) {
	return maps.Clone(t.entries), maps.Clone(t.waiting)
}

// Needed reports whether any entry needs a token for longer than its next probe.
func (t *Totals) Needed(token secret.Fingerprint) bool { return t.entries[token] > t.waiting[token] }

// Problems reports each kind of case once, by its first entry.
func (t *Totals) Problems() (problems []problem.Problem) {
	first, count := map[caseKind]oneCase{}, map[caseKind]int{}
	for unit := range t.unwell {
		for _, c := range t.summaries[unit].cases {
			if count[c.kind] == 0 || c.entry.Compare(first[c.kind].entry.Key) < 0 {
				first[c.kind] = c
			}
			count[c.kind]++
		}
	}
	for _, kind := range slices.Sorted(maps.Keys(first)) {
		problems = append(problems, first[kind].problem(count[kind]))
	}
	return problems
}

// Examples returns the first entry that drifts, and the first that is stranded.
func (t *Totals) Examples() []report.EntryStatus {
	first := map[report.State]report.EntryStatus{}
	for unit := range t.unwell {
		for _, e := range t.summaries[unit].Entries {
			if other, found := first[e.State]; isUnwell(e) && (!found || e.Compare(other.Key) < 0) {
				first[e.State] = e
			}
		}
	}
	return slices.SortedFunc(maps.Values(first), func(a, b report.EntryStatus) int { return cmp.Compare(a.State, b.State) })
}
