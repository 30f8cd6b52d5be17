package agent

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/gateway"
	"regkeep/agent/internal/workloads"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// extender lets the gateway swap a workload's expired token, under the settings in force.
type extender struct{ *daemon }

func (e extender) Extend(r *http.Request, body []byte, token secret.Token) gateway.Tokens {
	s := e.session.Load()
	if s.dataDir.mirror() == nil || s.nomad == nil || !s.settings.ExtendsWorkloads() {
		return nil
	}
	node := workloads.Node{Log: e.log, Files: s.dataDir.mirror(), Consul: s.consul, Nomad: s.nomad, Exclude: s.settings.Exclude, Reader: e.awaitReader}
	node.Extends = func(service intent.WorkloadService) bool {
		return slices.ContainsFunc(s.settings.Tokens(), func(t config.Token) bool {
			return t.ExtendWorkloads && t.Name == rolename.Block(service.Role) && scope.Globs(t.AdoptServices).Match(service.Name, strings.TrimSuffix(service.Name, registry.SidecarID("")))
		})
	}
	role, err := node.RoleFor(r.Context(), token, r.URL.Path, body)
	if err != nil && !errors.Is(err, workloads.ErrNotExtended) {
		e.logger.Debug("an extended token was not swapped", "token", string(token.Fingerprint()), "reason", err)
	}
	if err != nil {
		return nil
	}
	return tokenProvider(func() *tokens.Keeper { return e.session.Load().verifiedKeepers().Need(role) })
}

// awaitReader returns the token that reads the node, and who the agent is. After a start or a
// reload it waits for the session's first reading.
func (d *daemon) awaitReader(ctx context.Context) (secret.Token, consul.Self, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	for {
		if last := d.lastReport(); last.Observed {
			return last.Reader, last.Self, nil
		}
		if !wait.Sleep(ctx, 10*time.Millisecond) {
			return secret.Token{}, consul.Self{}, errors.New("the node has not been read")
		}
	}
}
