// Package orphan finds and removes catalog rows whose owner is gone.
//
// An entry is alive, gone or unknown, and only gone is deleted. An error, a
// filtered list and a failing check all leave it unknown or alive.
//
// Find is pure: it returns the Evidence in one observation. withhold, which is pure too,
// drops the evidence that rows hidden by ACLs could overturn. A tracker requires the rest
// to hold through a grace. A deleter reads again before each batch of deletes and after
// it. The daemon's Cleaner and the one-shot Sweep both use those four.
package orphan

import (
	"encoding/json"
	"slices"

	"regkeep/registry"
)

// Kind says what the evidence against an orphan is.
type Kind string

// The kinds of orphan.
const (
	CatalogOnly       Kind = "catalog-only"
	DeadAlloc         Kind = "dead-alloc"
	ParentlessSidecar Kind = "parentless-sidecar"
	DeadNode          Kind = "dead-node"
	Forced            Kind = "forced" // named by an operator, without evidence
)

// Result is what became of an orphan.
type Result string

// The results.
const (
	Waiting  Result = "waiting"   // its evidence has not yet held for the grace
	Planned  Result = "planned"   // due for removal, which was not asked for or not reached
	Capped   Result = "capped"    // left because of -max-deletes
	Removed  Result = "removed"   // and read back as gone
	Kept     Result = "kept"      // no orphan after all: its owner came back
	CameBack Result = "came-back" // something registers it again
	Failed   Result = "failed"
)

// Orphan is an entry, or a node, that should not be in the catalog.
type Orphan struct {
	Kind      Kind   `json:"kind"`
	Node      string `json:"node"`
	ServiceID string `json:"service_id"`
	CheckID   string `json:"check_id"`
	Name      string `json:"name"`
	Evidence  string `json:"evidence"`
	Result    Result `json:"result"`
	Detail    string `json:"detail,omitempty"`
	// Row is the orphan as it was, and Services and Checks are the rows that go
	// with it, so that all can be put back.
	Row      json.RawMessage   `json:"row"`
	Services []json.RawMessage `json:"services,omitempty"`
	Checks   []json.RawMessage `json:"checks,omitempty"`

	key       registry.Key // zero for a node
	err       error        // why it Failed
	checkIDs  []string
	checks    []*registry.Check // its own row if it is a check, else those that go with it
	atAgent   bool              // the local agent holds it
	onAbsence bool              // the only evidence is that something was not found
}

func (o *Orphan) fail(err error) { o.Result, o.Detail, o.err = Failed, err.Error(), err }

// Unchecked is a number of entries on which nothing could be decided, for one reason.
type Unchecked struct {
	Reason string `json:"reason"`
	Count  int    `json:"count"`
	// Examples names the first few, as node/ID.
	Examples []string `json:"examples"`
	// Failure is set if a server that was needed gave no usable answer.
	Failure bool `json:"failure"`
}

// Gaps gathers Unchecked by reason.
type Gaps []Unchecked

// Add counts each under its reason.
func (g *Gaps) Add(more ...Unchecked) {
	const maxExamples = 3
	for _, u := range more {
		i := slices.IndexFunc(*g, func(have Unchecked) bool { return have.Reason == u.Reason })
		if i < 0 {
			i, *g = len(*g), append(*g, Unchecked{Reason: u.Reason, Failure: u.Failure, Examples: []string{}})
		}
		have := &(*g)[i]
		have.Count += u.Count
		have.Examples = append(have.Examples, u.Examples[:min(len(u.Examples), maxExamples-len(have.Examples))]...)
	}
}
