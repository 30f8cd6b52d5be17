package audit

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"regkeep/agent/fleet"
	"regkeep/agent/leaked"
	"regkeep/reconcile/inspect"
	"regkeep/reconcile/leak"
	"regkeep/reconcile/orphan"
)

// The kinds of finding that do not come from one reading of a node.
const (
	TokenGone    inspect.Kind = "token-gone"
	TokenExpires inspect.Kind = "token-expires"
	Daemon       inspect.Kind = "daemon" // the node's regkeep reports a problem
)

// The results of a token in a Report, beside leaked.Unchecked.
const (
	Leaked orphan.Result = "leaked"
	Static orphan.Result = "static" // nothing will end it, and regkeep never deletes it
)

// Report is what `regkeep audit -json` prints.
type Report struct {
	Totals Totals `json:"totals"`
	// Nodes has every node, the worst first.
	Nodes []*Node `json:"nodes"`
	// Tokens has the leaked tokens, the static ones, and those that could not be judged, the oldest first.
	Tokens []*leaked.Token `json:"tokens"`
	// Unchecked has what could not be seen, each with the right or the flag that would show it.
	Unchecked []orphan.Unchecked `json:"unchecked"`
	Notes     []string           `json:"notes,omitempty"`
}

// Totals count nodes, findings and tokens.
type Totals struct {
	Nodes     int `json:"nodes"`
	Protected int `json:"protected"`
	// Unknown counts the nodes on which a fault might not have shown, with or without a finding.
	Unknown     int `json:"unknown"`
	FailedNodes int `json:"failed_nodes"`

	Frozen  int `json:"frozen"`
	Orphans int `json:"orphans"`
	Missing int `json:"missing"`
	// EndingTokens counts the running services whose own token is gone or will expire.
	EndingTokens int `json:"ending_tokens"`
	// Unprotected counts the entries on protected nodes that regkeep would not move.
	Unprotected int `json:"unprotected"`

	LeakedTokens  int `json:"leaked_tokens"`
	StaticTokens  int `json:"static_tokens"`
	UnknownTokens int `json:"unknown_tokens"`
	// KeptTokens counts those of Nomad and Vault that are too young to judge, or that may be in use.
	KeptTokens int `json:"kept_tokens"`
}

// State is how a node stands.
type State string

// The states, from worst to best.
const (
	StateProblem State = "problem"
	StateUnknown State = "unknown"
	StateOK      State = "ok"
)

// Node is one node of a Report.
type Node struct {
	Node        string            `json:"node"`
	State       State             `json:"state"`
	Protected   bool              `json:"protected"`
	Unprotected int               `json:"unprotected"`
	Findings    []inspect.Finding `json:"findings"`
	// Detail is why its agent gave no usable answer.
	Detail string `json:"detail,omitempty"`

	daemon  *fleet.Node // nil unless Protected
	reading inspect.Reading
	err     error
}

// Found reports whether anything is wrong. A static token is not, since every cluster has one.
func (r *Report) Found() bool {
	return r.Totals.LeakedTokens > 0 || slices.ContainsFunc(r.Nodes, func(n *Node) bool { return n.State == StateProblem })
}

func (a *audit) judgeTokens(ctx context.Context) {
	a.report.Tokens = []*leaked.Token{}
	if a.tokens == nil {
		return
	}
	logins, gap := a.logins()
	facts, err := a.Facts(ctx, *a.tokens, logins, gap)
	if err != nil {
		a.gap("leaked and static tokens cannot be seen: "+err.Error(), 1)
		return
	}
	totals := &a.report.Totals
	for _, v := range leak.Judge(facts) {
		t := leaked.Describe(v)
		switch {
		case v.Finding == leak.Leaked:
			t.Result = Leaked
			totals.LeakedTokens++
		case v.Finding == leak.Unasked || v.Finding == leak.Unread:
			a.gap("tokens cannot be judged: "+v.Reason, 1, t.Accessor)
			totals.UnknownTokens++
		case v.Finding == leak.NotOurs && v.Token.Expires.IsZero():
			t.Result, t.Evidence, t.Detail = Static, "it never expires", v.Token.Description
			totals.StaticTokens++
		case v.Finding == leak.MayBeInUse:
			totals.KeptTokens++
			continue
		default:
			continue
		}
		a.report.Tokens = append(a.report.Tokens, t)
	}
	if facts.NoLeases.Finding == leak.Unread {
		a.gap("tokens cannot be judged: "+facts.NoLeases.Reason, 0)
	}
	slices.SortStableFunc(a.report.Tokens, func(x, y *leaked.Token) int { return x.Created.Compare(y.Created) })
}

// logins returns the evidence on Nomad's logins from what has been read, if that is whole.
func (a *audit) logins() (*leak.Logins, leak.Gap) {
	switch {
	case a.noCensus != leak.Gap{}:
		return nil, a.noCensus
	case a.hidden != "" || slices.ContainsFunc(a.nodes, func(n *Node) bool { return n.err != nil }):
		return nil, leak.Gap{Finding: leak.Unread, Reason: "the catalog was not seen whole"}
	}
	logins := &leak.Logins{Census: a.census, Members: a.members}
	for _, n := range a.nodes {
		logins.Instances = append(logins.Instances, n.reading.Instances...)
	}
	return logins, leak.Gap{}
}

func (a *audit) finish() *Report {
	totals := &a.report.Totals
	if a.noCensus.Finding == leak.Unread { // it may run services of which the catalog has none
		a.gap("Nomad's services cannot be judged: "+a.noCensus.Reason, 0)
	}
	for _, n := range a.nodes {
		n.Findings = append(n.Findings, n.reading.Findings...)
		a.addDaemon(n)
		blind := a.blindSpots(n)
		for _, reason := range blind {
			a.gap(reason, 1, n.Node)
		}
		n.State = StateOK
		if len(blind) > 0 || a.hidden != "" {
			n.State = StateUnknown
			totals.Unknown++
		}
		if len(n.Findings) > 0 {
			n.State = StateProblem
		}
		totals.add(n)
	}
	rank := func(n *Node) int { return slices.Index([]State{StateProblem, StateUnknown, StateOK}, n.State) }
	slices.SortFunc(a.nodes, func(x, y *Node) int {
		return cmp.Or(rank(x)-rank(y), len(y.Findings)-len(x.Findings), strings.Compare(x.Node, y.Node))
	})
	a.report.Nodes, a.report.Unchecked = append([]*Node{}, a.nodes...), a.gaps
	return &a.report
}

func (t *Totals) add(n *Node) {
	t.Nodes++
	t.Unprotected += n.Unprotected
	if n.Protected {
		t.Protected++
	}
	counts := map[inspect.Kind]*int{
		inspect.Frozen: &t.Frozen, inspect.Orphan: &t.Orphans, inspect.Missing: &t.Missing,
		inspect.FailedNode: &t.FailedNodes, TokenGone: &t.EndingTokens, TokenExpires: &t.EndingTokens,
	}
	for _, f := range n.Findings {
		if count := counts[f.Kind]; count != nil {
			*count++
		}
	}
}
