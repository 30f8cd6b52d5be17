package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"regkeep/agent"
	"regkeep/agent/config"
	"regkeep/agent/policy"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/definitions"
)

// InNamespace reports whether the policy is for a namespace of Consul Enterprise other than the default one.
func (p *parameters) InNamespace() bool { return !registry.SameNamespace(p.ConsulNamespace, "") }

func (p *parameters) isOfNamespace(r policy.Rule) bool {
	return p.InNamespace() && consul.IsNamespaced(strings.TrimSuffix(r.Resource, "_prefix"))
}

// NamespaceRules returns the rules that go in the policy's namespace block.
func (p *parameters) NamespaceRules() []policy.Rule {
	return slices.DeleteFunc(slices.Clone(p.Rules), func(r policy.Rule) bool { return !p.isOfNamespace(r) })
}

// OuterRules returns the rules that go outside that block.
func (p *parameters) OuterRules() []policy.Rule {
	return slices.DeleteFunc(slices.Clone(p.Rules), func(r policy.Rule) bool { return p.isOfNamespace(r) && !r.ForSlot })
}

// takeRules works out the policy of a named token. defaultWriter is the setting default_slot_writer.
func (p *parameters) takeRules(t config.Token, servesAsCleanup bool, defaultWriter string) error {
	names, patterns, err := p.servicesOf(t)
	if err != nil {
		return err
	}
	for _, service := range slices.Concat(patterns, names) {
		if err := cmp.Or(checkText(service), formatPolicy.admits(service)); err != nil {
			return fmt.Errorf("the service %q: %w", service, err)
		}
	}
	for _, pattern := range patterns {
		if err := p.allowPattern(pattern); err != nil {
			return err
		}
	}
	for _, name := range names {
		p.AllowService(name)
	}
	if len(names)+len(patterns) > 0 {
		p.Allow("Read catalog rows, as a move with tag override, a proxy or an alias check does.", "node_prefix", "", "read")
	}
	if p.NodeChecks {
		p.AllowNodeChecks()
	}
	for _, slot := range t.AgentSlots {
		p.AllowSlot(slot)
	}
	if servesAsCleanup {
		p.AllowCleanup(p.AgentSlots, p.FleetPrefix)
	}
	if len(p.Rules) == 0 {
		return errors.New("nothing says which services the token is for; name them with -service, or give -name a token with adopt_services, services_dir or agent_slots")
	}
	return p.checkSlots(t, defaultWriter)
}

func (p *parameters) allowPattern(pattern string) error {
	switch prefix, isPrefix := strings.CutSuffix(pattern, "*"); {
	case strings.Contains(prefix, "*"):
		return fmt.Errorf("a Consul policy cannot match %q; name those services with -service, "+
			"or end the pattern at its first *", pattern)
	case isPrefix:
		p.Allow("Register these services, and mend their catalog rows.", "service_prefix", prefix, "write")
	default:
		p.AllowService(pattern)
	}
	return nil
}

// checkSlots refuses a policy with which the daemon would keep the token out of one of its slots.
func (p *parameters) checkSlots(t config.Token, defaultWriter string) error {
	found := agent.SlotWrites{Known: true}
	for _, r := range p.Rules {
		if r.Access == "write" {
			found.Token = append(found.Token, r.Right)
		}
	}
	for _, slot := range t.AgentSlots {
		if err := (agent.SlotLoan{Slot: slot, Name: t.Name, DefaultWriter: defaultWriter}).Judge(found); err != nil {
			return err
		}
	}
	return nil
}

// servicesOf returns the services in the flags, or else those that the settings give a token.
// Only the operator writes patterns. A name from a file is never one.
func (p *parameters) servicesOf(t config.Token) (names, patterns []string, err error) {
	switch i := slices.IndexFunc(p.Services, func(name string) bool { return strings.Contains(name, "*") }); {
	case i >= 0:
		return nil, nil, fmt.Errorf("-service takes one name, and %q looks like a pattern; "+
			"if it is meant as one, give it to -service-pattern", p.Services[i])
	case len(p.Services)+len(p.ServicePatterns) > 0:
		return p.Services, p.ServicePatterns, nil
	case slices.Contains(t.AgentSlots, consul.SlotConfigFile):
		return nil, nil, errors.New("regkeep does not read the services in Consul's configuration; " +
			"name them, and any others of this token, with -service")
	case t.ServicesDir == "":
		return nil, t.AdoptServices, nil
	}
	names, err = p.declaredServices(t.ServicesDir)
	return names, t.AdoptServices, err
}

// declaredServices also adds the rule for the directory's node-level checks.
func (p *parameters) declaredServices(dir string) (names []string, err error) {
	declared := definitions.Load(dir)
	if len(declared.Problems) > 0 {
		return nil, fmt.Errorf("%s; mend that, or name the services with -service", declared.Problems[0])
	}
	for _, item := range declared.Items {
		switch {
		case item.Kind == registry.KindService:
			names = append(names, item.Name())
		case !item.IsNodeCheck():
		case p.Node == "" && !p.NodeChecks:
			return nil, fmt.Errorf("%s has a node-level check, which needs node:write; "+
				"give -node NAME for that right on one node, or -node-checks for it on every node", dir)
		default:
			p.AllowNodeChecks()
		}
	}
	return names, nil
}
