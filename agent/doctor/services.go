package doctor

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"regkeep/agent/config"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/rolename"
)

const (
	serviceCheck  = "service-tokens"
	workloadCheck = "workload-identity"
	// maxNamed is how many services one finding names.
	maxNamed = 10
)

// checkServiceTokens takes a lease for each service on this node that a block would give one.
func (e *checker) checkServiceTokens(ctx context.Context, vault *tokens.Vault) {
	for _, t := range e.settings.Tokens() {
		if !t.PerService() {
			continue
		}
		services := map[string]bool{}
		for _, entry := range e.Entries {
			if block, service, ofService := rolename.Split(entry.Role); ofService && block == t.Name {
				services[service] = true
			}
		}
		before := len(e.Findings)
		for _, service := range slices.Sorted(maps.Keys(services)) {
			e.checkServiceToken(ctx, vault, t, service)
		}
		if !e.entriesListed {
			e.addFor(t.Name, Unknown, serviceCheck, "the services of the "+t.Name+" block could not be listed", "")
		} else if len(e.Findings) == before {
			e.addFor(t.Name, OK, serviceCheck, fmt.Sprintf("each service of the %s block (%d on this node) has a role that writes its own name alone", t.Name, len(services)), "")
		}
	}
}

func (e *checker) checkServiceToken(ctx context.Context, vault *tokens.Vault, block config.Token, service string) {
	role := rolename.OfService(block.Name, service)
	const remedy = "regkeep init vault-roles prints a role for each service"
	path, err := tokens.ServicePath(block.VaultCreds(), service)
	if err != nil {
		e.addFor(role, Problem, serviceCheck, err.Error(), "")
		return
	}
	block.Name = role
	token := e.obtain(ctx, block, vault.Creds(path))
	if token == nil {
		return
	}
	own, other := consul.Right{Resource: "service", Segment: service, Access: "write"}, consul.Right{Resource: "service", Segment: consul.AnyName, Access: "write"}
	switch lacking, err := e.consul.Lacks(ctx, *token, own, other); {
	case err != nil:
		e.addFor(role, Failed, serviceCheck, err.Error(), "")
	case slices.Contains(lacking, own):
		e.addFor(role, Problem, "permission", "the token from "+path+" lacks "+own.Rule(), remedy)
	case !slices.Contains(lacking, other):
		e.addFor(role, Warning, serviceCheck, "the token from "+path+" can write every service", remedy)
	}
}

// expiring is the services whose tokens are from one auth method, and end.
type expiring struct {
	ttl                 time.Duration
	extended, uncovered []string // each with its time
}

// checkWorkloads finds an auth method with MaxTokenTTL by its tokens, which needs no right to read ACLs.
func (e *checker) checkWorkloads(ctx context.Context) {
	methods := map[string]*expiring{}
	for _, entry := range e.Entries {
		file := e.files[entry.Key]
		if file == nil || entry.Kind != registry.KindService || file.Token.IsZero() {
			continue
		}
		facts, err := e.consul.Describe(ctx, file.Token, consul.Stale)
		if err != nil || facts.AuthMethod == "" || facts.OfRegkeep || facts.Expires.IsZero() {
			continue // checkEntries reports a dead token, and servers that are down
		}
		if methods[facts.AuthMethod] == nil {
			methods[facts.AuthMethod] = &expiring{ttl: facts.Expires.Sub(facts.Created).Round(time.Second)}
		}
		m, text := methods[facts.AuthMethod], fmt.Sprintf("at %s %q", facts.Expires.UTC().Format(time.RFC3339), entry.ID)
		if slices.ContainsFunc(e.settings.Tokens(), func(t config.Token) bool { return t.ExtendWorkloads && t.Name == rolename.Block(entry.Role) }) {
			m.extended = append(m.extended, text)
		} else {
			m.uncovered = append(m.uncovered, text)
		}
	}
	const limits = "extension does not help templates, tasks that call Consul themselves, or Envoy"
	for _, name := range slices.Sorted(maps.Keys(methods)) {
		m := methods[name]
		subject := fmt.Sprintf("the auth method %q has a MaxTokenTTL of %s, and Nomad never logs in again", name, m.ttl)
		if len(m.uncovered) > 0 {
			e.add(Warning, workloadCheck, subject+"; these lose their heartbeats and updates: "+soonest(m.uncovered),
				"give a block with a token for each service extend_workloads, and put Nomad behind the gateway; "+limits)
		}
		if len(m.extended) > 0 {
			e.add(Warning, workloadCheck, subject+"; these are extended, if Nomad's Consul address is the gateway: "+soonest(m.extended), limits+", so give those another auth method")
		}
	}
}

// soonest takes texts that begin with their times.
func soonest(texts []string) string {
	slices.Sort(texts)
	if len(texts) <= maxNamed {
		return strings.Join(texts, ", ")
	}
	return fmt.Sprintf("%s, and %d later", strings.Join(texts[:maxNamed], ", "), len(texts)-maxNamed)
}
