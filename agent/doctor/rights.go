package doctor

import (
	"context"
	"maps"
	"slices"

	"regkeep/agent/config"
	"regkeep/agent/policy"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
)

// need is what one token must be allowed.
type need struct {
	role            string
	subject, remedy string
	rights          []consul.Right
	// access is to the named services. With consul.AnyName among them, it is meant to cover all.
	access   string
	services map[string]bool
}

func (e *checker) onNode(resource, access string) consul.Right {
	return consul.Right{Resource: resource, Segment: e.self.Node, Access: access}
}

func (e *checker) checkRights(ctx context.Context) {
	for _, t := range e.settings.Tokens() {
		if t.Name != registry.CleanupRole {
			e.checkNeed(ctx, e.writerNeed(t), t.Name)
		}
	}
	e.checkNeed(ctx, e.cleanupNeed(), e.settings.CleanupToken())
	for _, t := range e.settings.Tokens() {
		e.checkExcess(ctx, t)
	}
}

// take adds the rules of a policy that is confined to this node.
func (n *need) take(needed policy.Policy) {
	for _, rule := range needed.Rules {
		switch {
		case rule.Resource == "service_prefix" && rule.Access == n.access:
			n.services[consul.AnyName] = true
		case rule.Resource == "service_prefix":
			n.rights = append(n.rights, consul.Right{Resource: "service", Segment: consul.AnyName, Access: rule.Access})
		case rule.Resource == "node_prefix":
			n.rights = append(n.rights, consul.Right{Resource: "node", Segment: consul.AnyName, Access: rule.Access})
		default:
			n.rights = append(n.rights, rule.Right)
		}
	}
}

// writerNeed asks of a named token only what its own entries and slots take.
func (e *checker) writerNeed(t config.Token) need {
	n := need{role: t.Name, subject: "the " + t.Name + " token", access: "write", services: map[string]bool{}}
	n.remedy = "add the rule; regkeep init policy-token -name " + t.Name + " prints the policy"
	needed := policy.Policy{Node: e.self.Node}
	if t.Name == registry.RegistrationRole {
		n.remedy = "add the rule; regkeep init policy-registration prints the policy"
		needed.AllowRegistration()
	}
	for _, entry := range e.Entries {
		if entry.InScope && entry.Role == t.Name && entry.Kind == registry.KindService {
			n.services[entry.Name] = true
			needed.AllowNodeReads()
		}
	}
	if e.hasNodeChecks(t.Name) {
		needed.AllowNodeChecks()
	}
	if slices.Contains(t.AgentSlots, consul.SlotAgent) {
		needed.AllowSlot(consul.SlotAgent)
	}
	// Asking about its own node too tells a token that reads none from one that reads only that.
	if t.Name == registry.RegistrationRole && !needed.Allows(e.onNode("node", "write")) {
		n.rights = append(n.rights, e.onNode("node", "read"))
	}
	n.take(needed)
	return n
}

func (e *checker) cleanupNeed() need {
	n := need{role: registry.CleanupRole, subject: "the cleanup token", access: "read", services: map[string]bool{}}
	needed, setsSlots := policy.Policy{Node: e.self.Node}, len(e.settings.SlotNames()) > 0
	needed.AllowCleanup(setsSlots, e.settings.FleetPrefix)
	n.take(needed)
	flag := ""
	if e.settings.FleetPrefix != "" {
		flag = " -config FILE"
	} else if setsSlots {
		flag = " -agent-slots"
	}
	n.remedy = "add the rule; regkeep init policy-cleanup" + flag + " prints the policy"
	if name := e.settings.CleanupToken(); name != registry.CleanupRole {
		n.subject = "the " + name + " token, which serves as the cleanup token too,"
		n.remedy = "give a token that has it with -cleanup-token-file or -cleanup-vault-creds; regkeep init policy-cleanup prints the policy"
	}
	for _, entry := range e.Entries {
		if entry.Kind == registry.KindService {
			n.services[entry.Name] = true
		}
	}
	return n
}

// checkNeed asks whether the token of a name has some rights, and access to services.
func (e *checker) checkNeed(ctx context.Context, n need, name string) {
	token := e.tokens[name]
	if token == nil {
		return
	}
	if namespace := e.settings.Consul.Namespace; !registry.SameNamespace(namespace, "") {
		n.remedy += ", if you add -consul-namespace " + namespace
	}
	for _, service := range slices.Sorted(maps.Keys(n.services)) {
		n.rights = append(n.rights, consul.Right{Resource: "service", Segment: service, Access: n.access})
	}
	lacking, err := e.consul.Lacks(ctx, *token, n.rights...)
	if err != nil {
		e.addFor(name, Failed, tokenCheck(n.role), err.Error(), "")
		return
	}
	lacks := func(rule string) { e.addFor(name, Problem, "permission", n.subject+" lacks "+rule, n.remedy) }

	var services []consul.Right
	for _, right := range lacking {
		switch {
		case right.Resource == "service" && right.Access == n.access:
			services = append(services, right)
		case right.Resource == "service" && right.Segment == consul.AnyName:
			lacks(consul.Right{Resource: "service_prefix", Access: right.Access}.Rule())
		case right.Resource == "node" && right.Segment == consul.AnyName:
			e.checkOtherNodes(n, slices.Contains(lacking, e.onNode("node", "read")))
		default:
			lacks(right.Rule())
		}
	}
	everyService := consul.Right{Resource: "service_prefix", Access: n.access}.Rule()
	if n.services[consul.AnyName] && len(services) == len(n.services) {
		lacks(everyService)
		return
	}
	for _, right := range services {
		if right.Segment == consul.AnyName {
			e.addFor(name, Warning, "permission", n.subject+" covers only some services", "that may be meant; "+everyService+" covers all")
		} else {
			lacks(right.Rule())
		}
	}
	switch {
	case len(lacking) > 0:
	case !e.entriesListed:
		e.addFor(name, Unknown, tokenCheck(n.role), n.subject+" was not tried on the entries, which could not be listed", "")
	default:
		e.addFor(name, OK, tokenCheck(n.role), n.subject+" has every rule that it needs", "")
	}
}

// checkOtherNodes reports a token that cannot read every node. If it reads its
// own, that does harm only once the node has a proxy in scope.
func (e *checker) checkOtherNodes(n need, readsNone bool) {
	level := Warning
	if readsNone || slices.ContainsFunc(e.Entries, func(entry report.EntryStatus) bool {
		file := e.files[entry.Key]
		return entry.InScope && entry.Role == n.role && file != nil && file.Mesh
	}) {
		level = Problem
	}
	rule := consul.Right{Resource: "node_prefix", Access: "read"}.Rule()
	e.addFor(n.role, level, "permission", n.subject+" lacks "+rule+", which a proxy or an alias check needs to see other nodes", n.remedy)
}
