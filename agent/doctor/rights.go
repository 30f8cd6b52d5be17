package doctor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"regkeep/reconcile"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// These stand for every service and every node: only a prefix rule covers them.
const (
	anyService = "7f3a-no-such-service"
	anyNode    = "7f3a-no-such-node"
)

func (e *checker) checkRights(ctx context.Context) {
	right := func(resource, access string) consul.Right {
		return consul.Right{Resource: resource, Segment: e.self.Node, Access: access}
	}
	node := right("node", "read")
	for _, entry := range e.Entries {
		if file := e.files[entry.Key]; entry.InScope && entry.Kind == registry.KindCheck && (file == nil || !file.Maintenance) {
			node.Access = "write" // to move or register a node-level check
		}
	}
	e.checkToken(ctx, "registration", e.registration, "write", node, right("agent", "read"), consul.Right{Resource: "node", Segment: anyNode, Access: "read"})
	e.checkToken(ctx, "cleanup", e.cleanup, "read", right("node", "write"), right("agent", "read"))
}

// checkToken checks some rights, and access to services.
func (e *checker) checkToken(ctx context.Context, role string, token *secret.Token, access string, rights ...consul.Right) {
	if token == nil {
		return
	}
	names := map[string]bool{anyService: true}
	for _, entry := range e.Entries {
		if entry.Kind == registry.KindService && (access == "read" || entry.InScope) {
			names[entry.Name] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(names)) {
		rights = append(rights, consul.Right{Resource: "service", Segment: name, Access: access})
	}
	lacking, err := e.consul.Lacks(ctx, *token, rights...)
	if err != nil {
		e.add(Failed, role+"-token", err.Error(), "")
		return
	}

	subject := "the " + role + " token"
	remedy := "add the rule; regkeep init policy-" + role + " prints the policy"
	if role == "cleanup" && e.cleanup == e.registration {
		subject = "the registration token, which serves as the cleanup token too,"
		remedy = "give a token that has it with -cleanup-token-file or -cleanup-vault-creds; regkeep init policy-cleanup prints the policy"
	}
	var services []consul.Right
	for _, right := range lacking {
		switch {
		case right.Resource == "service":
			services = append(services, right)
		case right.Segment == anyNode:
			e.checkOtherNodes(subject, remedy, slices.Contains(lacking, consul.Right{Resource: "node", Segment: e.self.Node, Access: "read"}))
		default:
			e.add(Problem, "permission", subject+" lacks "+right.Rule(), remedy)
		}
	}
	everyService := consul.Right{Resource: "service_prefix", Access: access}.Rule()
	if len(services) == len(names) {
		e.add(Problem, "permission", subject+" lacks "+everyService, remedy)
		return
	}
	for _, right := range services {
		if right.Segment == anyService {
			e.add(Warning, "permission", subject+" covers only some services", "that may be meant; "+everyService+" covers all")
		} else {
			e.add(Problem, "permission", subject+" lacks "+right.Rule(), remedy)
		}
	}
	if len(lacking) == 0 {
		e.add(OK, role+"-token", subject+" has every rule that it needs", "")
	}
}

// checkOtherNodes reports a token that cannot read every node. If it reads its
// own, that does harm only once the node has a proxy in scope.
func (e *checker) checkOtherNodes(subject, remedy string, readsNone bool) {
	level := Warning
	if readsNone || slices.ContainsFunc(e.Entries, func(entry reconcile.EntryStatus) bool {
		file := e.files[entry.Key]
		return entry.InScope && file != nil && file.Mesh
	}) {
		level = Problem
	}
	rule := consul.Right{Resource: "node_prefix", Access: "read"}.Rule()
	e.add(level, "permission", subject+" lacks "+rule+", which a proxy or an alias check needs to see other nodes", remedy)
}

// checkAgentToken looks for signs that the Consul agent's own token is dead or
// weak. Consul does not show that token, unless it is stored in the data directory.
func (e *checker) checkAgentToken(ctx context.Context) {
	const check = "agent-token"
	needs := []consul.Right{{Resource: "node", Segment: e.self.Node, Access: "write"}, {Resource: "service", Segment: anyService, Access: "read"}}
	remedy := fmt.Sprintf(`give the Consul agent a live token with %s and service_prefix "" { policy = "read" }: consul acl set-agent-token agent TOKEN`, needs[0].Rule())
	before := len(e.Findings)

	if token := e.dataDir.AgentToken(); e.dataDir.Path != "" && !token.IsZero() {
		if err := e.consul.Verify(ctx, token); errors.Is(err, tokens.ErrDead) {
			e.add(Problem, check, "the Consul agent's own token is dead", remedy)
		} else if lacking, _ := e.consul.Lacks(ctx, token, needs...); len(lacking) > 0 {
			e.add(Problem, check, fmt.Sprintf("the Consul agent's own token lacks %s:%s", lacking[0].Resource, lacking[0].Access), remedy)
		}
	}
	if e.cleanup != nil {
		catalog, err := e.consul.Catalog(ctx, *e.cleanup, e.self.Node, consul.Stale)
		if err == nil && catalog.Node != nil && !maps.Equal(catalog.Node.Meta, e.self.Meta) {
			e.add(Warning, check, "the agent has not written its node's metadata to the catalog: unless it has only just started, its own token is dead or weak", remedy)
		}
	}
	if !e.self.KeepsTombstones() && slices.ContainsFunc(e.Orphans, func(o *reconcile.Orphan) bool { return o.Kind == reconcile.CatalogOnly }) {
		e.add(Warning, check, "this Consul version removes orphans with the agent's own token, and has not: that token may be dead or weak", remedy)
	}
	if len(e.Findings) == before && !slices.ContainsFunc(e.Findings, func(f Finding) bool { return f.Check == check }) {
		e.add(OK, check, "no sign that the Consul agent's own token is dead or weak", "")
	}
}
