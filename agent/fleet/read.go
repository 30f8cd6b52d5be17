package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// State is how a node stands.
type State string

// The states, in the order in which they are listed.
const (
	StateProblem State = "problem"
	StateMissing State = "missing"
	StateOK      State = "ok"
)

// Node is one line of `regkeep fleet`.
type Node struct {
	Node   string `json:"node"`
	State  State  `json:"state"`
	Detail string `json:"detail,omitempty"`
	// Summary is nil unless the node has one that is current and can be read.
	*Summary
}

// Report is what `regkeep fleet -json` prints.
type Report struct {
	Nodes []Node `json:"nodes"`
	// Unknown lists, for a Query with an accessor, the nodes that cannot say whether they hold it.
	Unknown []string `json:"unknown,omitempty"`
}

// Query chooses nodes.
type Query struct {
	Prefix string
	// With no Nodes, all are chosen.
	Nodes, Skip scope.Globs
	Accessor    string // in lower case; may be empty
}

// Read takes four requests, and one more for an accessor, whatever the number of nodes.
func Read(ctx context.Context, client *consul.Client, token secret.Token, q Query) (Report, error) {
	var agents []consul.AgentStatus
	var keys []consul.Key
	var members map[string]consul.Member
	var reading errgroup.Group
	reading.Go(func() (err error) { members, err = client.Members(ctx, token); return err })
	reading.Go(func() (err error) { agents, err = client.Agents(ctx, token); return err })
	reading.Go(func() (err error) { keys, err = client.Keys(ctx, token, KeyOf(q.Prefix, "")); return err })
	if err := cmp.Or(checkRights(ctx, client, token, q), checkAccessor(ctx, client, q.Accessor), reading.Wait()); err != nil {
		return Report{}, err
	}
	nodes, err := q.choose(merge(members, agents, keys, q.Prefix))
	if err != nil {
		return Report{}, err
	}
	report := Report{Nodes: []Node{}}
	for _, n := range nodes {
		switch {
		case q.Accessor == "" || n.Summary != nil && n.holds(q.Accessor):
			report.Nodes = append(report.Nodes, n)
		case n.Summary == nil || n.Incomplete:
			report.Unknown = append(report.Unknown, n.Node)
		}
	}
	return report, nil
}

// choose refuses a pattern that matches nothing, since no answer would be given for the nodes that it means.
func (q Query) choose(nodes []Node) ([]Node, error) {
	for _, pattern := range q.Nodes {
		if !slices.ContainsFunc(nodes, func(n Node) bool { return scope.Globs{pattern}.Match(n.Node) }) {
			return nil, fmt.Errorf("no node that the token may read matches %.80q; check -node", pattern)
		}
	}
	nodes = slices.DeleteFunc(nodes, func(n Node) bool {
		chosen := len(q.Nodes) == 0 || q.Nodes.Match(n.Node)
		return !chosen || q.Skip.Match(n.Node)
	})
	if len(nodes) == 0 {
		return nil, errors.New("no node that the token may read is chosen; check -node and -skip")
	}
	return nodes, nil
}

// checkAccessor refuses a token's secret, which no node would report. During a leak it is what people have in hand.
func checkAccessor(ctx context.Context, client *consul.Client, given string) error {
	if given == "" {
		return nil
	}
	accessor, err := client.Accessor(ctx, secret.New(given))
	if accessor != "" {
		return fmt.Errorf("that is the token's SecretID; give its AccessorID, %s", accessor)
	}
	return err
}

// checkRights is needed because Consul filters in silence: a node without a daemon would be left out.
func checkRights(ctx context.Context, client *consul.Client, token secret.Token, q Query) error {
	lacking, err := client.Lacks(ctx, token, consul.Right{Resource: "node", Segment: consul.AnyName, Access: "read"},
		consul.Right{Resource: "key", Segment: KeyOf(q.Prefix, consul.AnyName), Access: "read"})
	if err != nil || len(lacking) == 0 {
		return err
	}
	rule := consul.Right{Resource: lacking[0].Resource + "_prefix", Segment: strings.TrimSuffix(lacking[0].Segment, consul.AnyName), Access: "read"}.Rule()
	return errors.New("the token lacks " + rule + ", so nodes would be left out; regkeep init policy-fleet prints the policy")
}

// merge returns a Node for each member, agent and key, trouble first. A node that has left is
// only among the members: the servers delete its rows, its session and so its key.
func merge(members map[string]consul.Member, agents []consul.AgentStatus, keys []consul.Key, prefix string) []Node {
	nodes, failed := make(map[string]Node, len(agents)), map[string]bool{}
	for _, agent := range agents {
		name := strings.ToLower(agent.Node)
		nodes[name], failed[name] = Node{Node: agent.Node, State: StateMissing, Detail: "no daemon reports from it"}, agent.Status != registry.Passing
		if failed[name] {
			nodes[name] = Node{Node: agent.Node, State: StateMissing, Detail: "its Consul agent has failed"}
		}
	}
	for name, member := range members {
		switch {
		case member.Left:
			nodes[name], failed[name] = Node{Node: member.Name, State: StateMissing, Detail: "its Consul agent has left"}, true
		case nodes[name].Node == "":
			nodes[name] = Node{Node: member.Name, State: StateMissing, Detail: "its Consul agent is not in the catalog"}
		}
	}
	for _, key := range keys {
		name := strings.TrimPrefix(key.Key, KeyOf(prefix, ""))
		// The key of another prefix that begins alike is none of a node.
		if lower := strings.ToLower(name); name != "" && !failed[lower] && (!strings.Contains(name, "/") || nodes[lower].Node != "") {
			nodes[lower] = describe(name, key)
		}
	}
	rank := func(s State) int { return slices.Index([]State{StateProblem, StateMissing, StateOK}, s) }
	return slices.SortedFunc(maps.Values(nodes), func(a, b Node) int { return cmp.Or(rank(a.State)-rank(b.State), strings.Compare(a.Node, b.Node)) })
}

func describe(name string, key consul.Key) Node {
	summary, err := decode(key.Value)
	switch {
	case err != nil:
		return Node{Node: name, State: StateProblem, Detail: err.Error()}
	case key.Session == "":
		return Node{Node: name, State: StateMissing, Detail: "no session holds its summary, which may be old"}
	}
	n := Node{Node: name, State: StateOK, Detail: summary.trouble(), Summary: &summary}
	if n.Detail != "" {
		n.State = StateProblem
	}
	return n
}
