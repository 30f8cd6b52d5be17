// Package policy lists the rules that a token needs for each of its uses, and writes them as policies.
// regkeep setup applies them, regkeep init prints them, and regkeep doctor tries a token against them.
package policy

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"regkeep/agent/fleet"
	"regkeep/registry"
	"regkeep/registry/consul"
)

// Rule is one rule of a Consul policy.
type Rule struct {
	consul.Right
	Reason  string
	ForSlot bool // the Consul agent needs it, and keeps to no namespace
}

// covers reports whether the rule allows a right, or all that another rule allows.
func (r Rule) covers(right consul.Right) bool {
	resource, isPrefix := strings.CutSuffix(r.Resource, "_prefix")
	switch {
	case r.Access != "write" && r.Access != right.Access:
		return false
	case isPrefix:
		return strings.TrimSuffix(right.Resource, "_prefix") == resource && strings.HasPrefix(right.Segment, r.Segment)
	}
	return right.Resource == resource && right.Segment == r.Segment
}

// Policy collects the rules of one token.
type Policy struct {
	Node  string // the node that it is confined to, or "" if it covers every node
	Rules []Rule
}

// Allows reports whether some rule allows a right.
func (p *Policy) Allows(right consul.Right) bool {
	return slices.ContainsFunc(p.Rules, func(r Rule) bool { return r.covers(right) })
}

// allow adds a rule. Of two for the same thing, the one that allows more stays.
func (p *Policy) allow(reason, resource, segment, access string) *Rule {
	i := slices.IndexFunc(p.Rules, func(r Rule) bool { return r.Resource == resource && r.Segment == segment })
	if i < 0 {
		i = len(p.Rules)
		p.Rules = append(p.Rules, Rule{Right: consul.Right{Resource: resource, Segment: segment}})
	}
	rule := &p.Rules[i]
	if rule.Access != "write" && rule.Access != access {
		rule.Reason, rule.Access = reason, access
	}
	return rule
}

// perNode returns the form of a resource that covers the policy's node, or else every node.
func (p *Policy) perNode(resource string) string {
	if p.Node == "" {
		return resource + "_prefix"
	}
	return resource
}

// withRisk adds to a reason what the rule risks if it covers every node.
func (p *Policy) withRisk(reason, risk string) string {
	if p.Node == "" {
		return reason + "\nA token from any node can then " + risk + "."
	}
	return reason
}

const askAgent = "Ask the agent for its name and version."

// AllowRegistration adds the rules of the registration token.
func (p *Policy) AllowRegistration() {
	p.allow("Register services again under the new token, and mend their catalog rows.", "service_prefix", "", "write")
	p.AllowNodeReads()
	p.allow(askAgent, p.perNode("agent"), p.Node, "read")
}

// AllowNodeReads is for a token that has services on it.
func (p *Policy) AllowNodeReads() {
	p.allow("Read the node's catalog rows. A proxy or an alias check also reads other nodes\n"+
		"with the token that registered it, and Consul hides what that may not read.", "node_prefix", "", "read")
}

// AllowServices takes each name literally, as Consul does in a rule for one service. A pattern may end in a *.
func (p *Policy) AllowServices(names, patterns []string) error {
	for _, service := range slices.Concat(patterns, names) {
		if err := checkService(service); err != nil {
			return err
		}
	}
	for _, pattern := range patterns {
		switch prefix, isPrefix := strings.CutSuffix(pattern, "*"); {
		case hasInnerStar(pattern):
			return PatternError{pattern}
		case isPrefix:
			p.allow("Register these services, and mend their catalog rows.", "service_prefix", prefix, "write")
		default:
			p.allowService(pattern)
		}
	}
	for _, name := range names {
		p.allowService(name)
	}
	if len(names)+len(patterns) > 0 {
		p.AllowNodeReads()
	}
	return nil
}

func hasInnerStar(pattern string) bool {
	return strings.Contains(strings.TrimSuffix(pattern, "*"), "*")
}

// PatternError is returned for a pattern that has a * before its end.
type PatternError struct{ Pattern string }

func (e PatternError) Error() string {
	return fmt.Sprintf("a Consul policy cannot match %q", e.Pattern)
}

// checkService refuses what a policy has no dependable way to quote.
func checkService(name string) error {
	unprintable := !utf8.ValidString(name) || strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) })
	switch {
	case name == "" || name != strings.TrimSpace(name):
		return fmt.Errorf("the service %q: it is empty, or begins or ends with a space; give its name alone", name)
	case unprintable:
		return fmt.Errorf("the service %q: it has a character that cannot be printed; remove that", name)
	case strings.Contains(name, "${"):
		return fmt.Errorf("the service %q: a policy cannot hold ${; choose a name without it", name)
	}
	return nil
}

func (p *Policy) allowService(name string) {
	p.allow("Register this service, and mend its catalog rows.", "service", name, "write")
	p.allow("The same for its sidecar.", "service", registry.SidecarID(name), "write")
}

// AllowServiceIdentity adds what Consul's service identity has, for a name that cannot be one.
func (p *Policy) AllowServiceIdentity(name string) {
	p.allowService(name)
	p.AllowNodeReads()
	p.allow("Its proxy finds its upstreams.", "service_prefix", "", "read")
}

// AllowNodeChecks is for a token that has node-level checks on it.
func (p *Policy) AllowNodeChecks() {
	p.allow("Register and move node-level checks.", p.perNode("node"), p.Node, "write")
}

// AllowSlot adds what the Consul agent does with the token in one of its slots.
func (p *Policy) AllowSlot(slot string) {
	allow := func(reason, resource, segment, access string) {
		p.allow(reason, resource, segment, access).ForSlot = true
	}
	switch slot {
	case consul.SlotAgent:
		allow("The agent keeps its node in the catalog.", p.perNode("node"), p.Node, "write")
		allow("The agent compares the catalog with what it holds.", "service_prefix", "", "read")
	case consul.SlotDefault, consul.SlotDNS:
		for _, resource := range []string{"node_prefix", "service_prefix", "query_prefix"} {
			allow("The agent answers DNS queries.", resource, "", "read")
		}
	case consul.SlotReplication:
		allow("A secondary datacenter's servers copy the tokens.", "acl", "", "write")
		allow("They copy the mesh's configuration too.", "operator", "", "write")
		allow("They copy the services' configuration and intentions too.", "service_prefix", "", "read")
	}
}

// IsNodeIdentity reports whether Consul's node identity allows just what the policy does.
func (p *Policy) IsNodeIdentity() bool {
	identity := Policy{Node: p.Node}
	identity.AllowSlot(consul.SlotAgent)
	return p.Node != "" && p.allowsAll(&identity) && identity.allowsAll(p)
}

func (p *Policy) allowsAll(other *Policy) bool {
	return !slices.ContainsFunc(other.Rules, func(r Rule) bool { return !p.Allows(r.Right) })
}

// AllowCleanup adds the rules of the cleanup token. fleetPrefix is "" if the node keeps no summary.
func (p *Policy) AllowCleanup(setsSlots bool, fleetPrefix string) {
	p.allow("See every service. Consul leaves the others out of its lists in silence.", "service_prefix", "", "read")
	p.allow(p.withRisk("Remove rows from the catalog.", "remove any other node"), p.perNode("node"), p.Node, "write")
	p.allow(askAgent, p.perNode("agent"), p.Node, "read")
	if setsSlots {
		p.allow(p.withRisk("Ask the agent for its name and version, and set its own tokens.",
			"stop any agent whose API it can reach"), p.perNode("agent"), p.Node, "write")
	}
	if fleetPrefix != "" {
		p.allow(p.withRisk("Keep the node's summary, for regkeep fleet.", "write any other's"),
			p.perNode("key"), fleet.KeyOf(fleetPrefix, p.Node), "write")
		p.allow(p.withRisk("Hold the summary with a session, which ends when the daemon does.", "end any session"),
			p.perNode("session"), p.Node, "write")
	}
}

// AllowFleetReader adds the rules for running regkeep fleet.
func (p *Policy) AllowFleetReader(fleetPrefix string) {
	p.allow("See which nodes there are, so that one without a daemon is missed.", "node_prefix", "", "read")
	p.allow("Read the nodes' summaries.", "key_prefix", fleet.KeyOf(fleetPrefix, ""), "read")
}

// AllowAudit adds the rules for running regkeep audit. fleetPrefix may be empty.
func (p *Policy) AllowAudit(fleetPrefix string) {
	p.allow("See every node, and its checks.", "node_prefix", "", "read")
	p.allow("See every service, and its checks.", "service_prefix", "", "read")
	p.allow("With -ask-agents, make sure that an agent is the node's own.", "agent_prefix", "", "read")
	p.allow("List the tokens, without their secrets, and read this token's own rules.", "acl", "", "read")
	if fleetPrefix != "" {
		p.AllowFleetReader(fleetPrefix)
	}
}

// AllowEngine adds what Vault's Consul secrets engine needs.
func (p *Policy) AllowEngine() { p.allow("Vault makes and deletes tokens.", "acl", "", "write") }
