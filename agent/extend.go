package agent

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	"regkeep/agent/gateway"
	"regkeep/agent/internal/workloads"
	"regkeep/reconcile"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
)

// extender lets the gateway swap a workload's expired token, under the settings in force.
type extender struct{ *daemon }

func (e extender) Extend(r *http.Request, body []byte, token secret.Token) gateway.Tokens {
	return e.lend(token, func(node workloads.Node) (string, error) { return node.RoleFor(r.Context(), token, r.URL.Path, body) })
}

// lend returns the tokens of the role that decide names, or nil.
func (e extender) lend(token secret.Token, decide func(workloads.Node) (role string, err error)) gateway.Tokens {
	p, mirror := e.inForce.Load(), e.dataDir.mirror()
	if mirror == nil || p.nomad == nil || !p.settings.ExtendsWorkloads() {
		return nil
	}
	node := workloads.Node{
		Log: e.log, Files: mirror, Consul: p.consul, Nomad: p.nomad,
		Exclude: p.settings.Rules.Exclude, Reader: e.awaitReader,
	}
	node.Extends = func(service intent.WorkloadService) bool {
		block := p.settings.Token(rolename.Block(service.Role))
		parent := strings.TrimSuffix(service.Name, registry.SidecarID(""))
		return block.ExtendWorkloads && scope.Globs(block.AdoptServices).Match(service.Name, parent)
	}
	role, err := decide(node)
	if err != nil && !errors.Is(err, workloads.ErrNotExtended) {
		e.logger.Debug("an extended token was not swapped", "token", string(token.Fingerprint()), "reason", err)
	}
	if err != nil {
		return nil
	}
	return tokenProvider(func() *tokens.Keeper { return e.keepers.Verified().Need(role) })
}

// awaitReader returns the token that reads the node, and who the agent is. After a start it waits
// for the first reading.
func (d *daemon) awaitReader(ctx context.Context) (secret.Token, consul.Self, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	last, observed := d.reports.await(ctx, func(r reconcile.Report) bool { return r.Observed })
	if !observed {
		return secret.Token{}, consul.Self{}, errors.New("the node has not been read")
	}
	return last.Reader, last.Self, nil
}
