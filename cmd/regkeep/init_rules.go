package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/fleet"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/definitions"
)

// rule is one rule of a Consul policy. Whole is set for a resource that has no names.
type rule struct {
	Resource, Segment, Access string
	Whole                     bool
	ForSlot                   bool // the Consul agent needs it, and keeps to no namespace
	Reason                    string
}

// allow adds a rule. Of two for the same thing, the one that allows more stays.
func (p *parameters) allow(reason, resource, segment, access string) {
	next := rule{Resource: resource, Segment: segment, Access: access, Whole: resource == "acl" || resource == "operator", Reason: reason}
	i := slices.IndexFunc(p.Rules, func(r rule) bool { return r.Resource == resource && r.Segment == segment })
	if i < 0 {
		p.Rules = append(p.Rules, next)
	} else if access == "write" {
		p.Rules[i] = next
	}
}

// InNamespace reports whether the policy is for a namespace of Consul Enterprise other than the default one.
func (p *parameters) InNamespace() bool { return !registry.SameNamespace(p.ConsulNamespace, "") }

func (p *parameters) isOfNamespace(r rule) bool {
	return p.InNamespace() && consul.IsNamespaced(strings.TrimSuffix(r.Resource, "_prefix"))
}

// NamespaceRules returns the rules that go in the policy's namespace block.
func (p *parameters) NamespaceRules() []rule {
	return slices.DeleteFunc(slices.Clone(p.Rules), func(r rule) bool { return !p.isOfNamespace(r) })
}

// OuterRules returns the rules that go outside that block.
func (p *parameters) OuterRules() []rule {
	return slices.DeleteFunc(slices.Clone(p.Rules), func(r rule) bool { return p.isOfNamespace(r) && !r.ForSlot })
}

// allowOnNode covers the node of -node, or else all.
func (p *parameters) allowOnNode(reason, resource, access string) {
	if p.Node == "" {
		resource += "_prefix"
	}
	p.allow(reason, resource, p.Node, access)
}

// takeRules works out the policy of a named token.
func (p *parameters) takeRules(t config.Token, servesAsCleanup bool) error {
	services, err := p.servicesOf(t)
	if err != nil {
		return err
	}
	for _, service := range services {
		if err := cmp.Or(checkText(service), formatPolicy.admits(service)); err != nil {
			return fmt.Errorf("the service %q: %w", service, err)
		}
		switch prefix, isPrefix := strings.CutSuffix(service, "*"); {
		case strings.Contains(prefix, "*"):
			return fmt.Errorf("a Consul policy cannot match %q; name those services with -service, or end the pattern at its first *", service)
		case isPrefix:
			p.allow("Register these services, and mend their catalog rows.", "service_prefix", prefix, "write")
		default:
			p.allow("Register this service, and mend its catalog rows.", "service", service, "write")
			p.allow("The same for its sidecar.", "service", registry.SidecarID(service), "write")
		}
	}
	if len(services) > 0 {
		p.allow("Read catalog rows, as a move with tag override, a proxy or an alias check does.", "node_prefix", "", "read")
	}
	if p.NodeChecks {
		p.allowOnNode("Register node-level checks.", "node", "write")
	}
	beforeSlots := len(p.Rules)
	for _, slot := range t.AgentSlots {
		p.allowSlot(slot)
	}
	for i := beforeSlots; i < len(p.Rules); i++ {
		p.Rules[i].ForSlot = true
	}
	if servesAsCleanup {
		const reason = "Serve as regkeep's cleanup token."
		p.allow(reason, "service_prefix", "", "read")
		p.allowOnNode(reason, "node", "write")
		access := "read"
		if p.AgentSlots {
			access = "write"
		}
		p.allowOnNode(reason, "agent", access)
	}
	if servesAsCleanup && p.FleetPrefix != "" {
		const reason = "Keep the node's summary, for regkeep fleet."
		resource := "key"
		if p.Node == "" {
			resource = "key_prefix"
		}
		p.allow(reason, resource, fleet.KeyOf(p.FleetPrefix, p.Node), "write")
		p.allowOnNode(reason, "session", "write")
	}
	if len(p.Rules) == 0 {
		return errors.New("nothing says which services the token is for; name them with -service, or give -name a token with adopt_services, services_dir or agent_slots")
	}
	return nil
}

// servicesOf returns -service, or else the services that the settings give a token.
func (p *parameters) servicesOf(t config.Token) ([]string, error) {
	switch {
	case len(p.Services) > 0:
		return p.Services, nil
	case slices.Contains(t.AgentSlots, consul.SlotConfigFile):
		return nil, errors.New("regkeep does not read Consul's configuration; name the services in it, and any others of this token, with -service")
	case t.ServicesDir == "":
		return t.AdoptServices, nil
	}
	declared, services := definitions.Load(t.ServicesDir), slices.Clone(t.AdoptServices)
	if len(declared.Problems) > 0 {
		return nil, fmt.Errorf("%s; mend that, or name the services with -service", declared.Problems[0])
	}
	for _, item := range declared.Items {
		if item.Kind == registry.KindService {
			services = append(services, item.ServiceName())
		} else if item.IsNodeCheck() {
			p.allowOnNode("Register node-level checks.", "node", "write")
		}
	}
	return services, nil
}

func (p *parameters) allowSlot(slot string) {
	switch slot {
	case consul.SlotAgent:
		p.allowOnNode("The agent keeps its node in the catalog.", "node", "write")
		p.allow("The agent compares the catalog with what it holds.", "service_prefix", "", "read")
	case consul.SlotDefault, consul.SlotDNS:
		for _, resource := range []string{"node_prefix", "service_prefix", "query_prefix"} {
			p.allow("The agent answers DNS queries.", resource, "", "read")
		}
	case consul.SlotReplication:
		p.allow("A secondary datacenter's servers copy the tokens.", "acl", "", "write")
		p.allow("They copy the mesh's configuration too.", "operator", "", "write")
		p.allow("They copy the services' configuration and intentions too.", "service_prefix", "", "read")
	}
}
