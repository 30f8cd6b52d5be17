package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/policy"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/definitions"
)

// registrationRules is the text of policy-registration.
func (p *parameters) registrationRules() string {
	rules := policy.Policy{Node: p.Node}
	rules.AllowRegistration()
	if p.NodeChecks {
		rules.AllowNodeChecks()
	}
	return rules.Text(p.ConsulNamespace)
}

// cleanupRules is the text of policy-cleanup.
func (p *parameters) cleanupRules() string {
	rules := policy.Policy{Node: p.Node}
	rules.AllowCleanup(p.AgentSlots, p.FleetPrefix)
	return rules.Text(p.ConsulNamespace)
}

// fleetRules is the text of policy-fleet.
func (p *parameters) fleetRules() string {
	var rules policy.Policy
	rules.AllowFleetReader(p.FleetPrefix)
	return rules.Text(p.ConsulNamespace)
}

// auditRules is the text of policy-audit.
func (p *parameters) auditRules() string {
	var rules policy.Policy
	rules.AllowAudit(p.FleetPrefix)
	return rules.Text(p.ConsulNamespace)
}

// takeRules works out the policy of a named token. defaultWriter is the setting default_slot_writer.
func (p *parameters) takeRules(t config.Token, servesAsCleanup bool, defaultWriter string) error {
	names, patterns, err := p.servicesOf(t)
	if err != nil {
		return err
	}
	err = p.AllowServices(names, patterns)
	if _, isBadPattern := errors.AsType[policy.PatternError](err); isBadPattern {
		return fmt.Errorf("%w; name those services with -service, or end the pattern at its first *", err)
	} else if err != nil {
		return err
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
		return errors.New("nothing says which services the token is for; name them with -service, " +
			"or give -name a token with services, adopt_services, services_dir or agent_slots")
	}
	return p.CheckSlots(t, defaultWriter)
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
	case slices.Contains(t.AgentSlots, consul.SlotConfigFile) && len(t.Services) == 0:
		return nil, nil, errors.New("regkeep does not read the services in Consul's configuration; " +
			"name them in the block's services, or name all of this token's with -service")
	case t.ServicesDir == "":
		return t.Services, policy.Patterns(t), nil
	}
	names, err = p.declaredServices(t.ServicesDir)
	return slices.Concat(t.Services, names), policy.Patterns(t), err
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
