// Package policy lists the Consul rules that a token needs for each of its uses.
// regkeep init prints them, and regkeep doctor tries a token against them.
package policy

import (
	"slices"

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

// Whole reports whether the rule is for a resource that has no names.
func (r Rule) Whole() bool { return r.Resource == "acl" || r.Resource == "operator" }

// Policy collects the rules of one token.
type Policy struct {
	Node  string // the node that it is confined to, or "" if it covers every node
	Rules []Rule
}

// Allow adds a rule. Of two for the same thing, the one that allows more stays.
func (p *Policy) Allow(reason, resource, segment, access string) {
	next := Rule{Right: consul.Right{Resource: resource, Segment: segment, Access: access}, Reason: reason}
	i := slices.IndexFunc(p.Rules, func(r Rule) bool { return r.Resource == resource && r.Segment == segment })
	if i < 0 {
		p.Rules = append(p.Rules, next)
	} else if access == "write" {
		p.Rules[i] = next
	}
}

// perNode returns the form of a resource that covers the policy's node, or else every node.
func (p *Policy) perNode(resource string) string {
	if p.Node == "" {
		return resource + "_prefix"
	}
	return resource
}

// AllowService takes the name literally, as Consul does in a rule for one service.
func (p *Policy) AllowService(name string) {
	p.Allow("Register this service, and mend its catalog rows.", "service", name, "write")
	p.Allow("The same for its sidecar.", "service", registry.SidecarID(name), "write")
}

// AllowNodeChecks is for a token that has node-level checks on it.
func (p *Policy) AllowNodeChecks() {
	p.Allow("Register node-level checks.", p.perNode("node"), p.Node, "write")
}

// AllowSlot adds what the Consul agent does with the token in one of its slots.
func (p *Policy) AllowSlot(slot string) {
	before := len(p.Rules)
	switch slot {
	case consul.SlotAgent:
		p.Allow("The agent keeps its node in the catalog.", p.perNode("node"), p.Node, "write")
		p.Allow("The agent compares the catalog with what it holds.", "service_prefix", "", "read")
	case consul.SlotDefault, consul.SlotDNS:
		for _, resource := range []string{"node_prefix", "service_prefix", "query_prefix"} {
			p.Allow("The agent answers DNS queries.", resource, "", "read")
		}
	case consul.SlotReplication:
		p.Allow("A secondary datacenter's servers copy the tokens.", "acl", "", "write")
		p.Allow("They copy the mesh's configuration too.", "operator", "", "write")
		p.Allow("They copy the services' configuration and intentions too.", "service_prefix", "", "read")
	}
	for i := before; i < len(p.Rules); i++ {
		p.Rules[i].ForSlot = true
	}
}

// AllowCleanup adds the rules of the cleanup token. fleetPrefix is "" if the node keeps no summary.
func (p *Policy) AllowCleanup(setsSlots bool, fleetPrefix string) {
	const serve, summary = "Serve as regkeep's cleanup token.", "Keep the node's summary, for regkeep fleet."
	p.Allow(serve, "service_prefix", "", "read")
	p.Allow(serve, p.perNode("node"), p.Node, "write")
	p.Allow(serve, p.perNode("agent"), p.Node, "read")
	if setsSlots {
		p.Allow(serve, p.perNode("agent"), p.Node, "write")
	}
	if fleetPrefix != "" {
		p.Allow(summary, p.perNode("key"), fleet.KeyOf(fleetPrefix, p.Node), "write")
		p.Allow(summary, p.perNode("session"), p.Node, "write")
	}
}
