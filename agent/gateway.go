package agent

import (
	"slices"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/activation"

	"regkeep/agent/config"
	"regkeep/agent/gateway"
	"regkeep/agent/internal/tokenset"
	"regkeep/tokens"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// serveGateway opens the gateway if there is to be one, and returns how to drain it.
func (d *daemon) serveGateway(settings *config.Settings) (stop func()) {
	passed := activation.Files(true)
	if settings.Gateway == "" && settings.GatewayGRPC == "" {
		if len(passed) > 0 {
			d.logger.Warn("systemd passed a socket, but -gateway is not set; its callers get 503")
		}
		return gateway.TurnAway(passed)
	}
	d.gateway = gateway.New(d.inForce.Load().gateway, d.logger)
	d.gateway.UseNamed(d.namedKeyFiles(settings))
	d.gateway.UseExtender(extender{d})
	d.gateway.UseMesh(&d.mesh)
	d.metrics.Register(d.gateway)
	return d.gateway.Open(settings.Gateway, settings.GatewayGRPC, passed)
}

// reloadGateway points the gateway, if there is one, at what the next settings name.
func (d *daemon) reloadGateway(old, next *parts) {
	if d.gateway == nil {
		return
	}
	if next.gateway != old.gateway {
		d.gateway.Use(next.gateway)
	}
	d.gateway.UseNamed(d.namedKeyFiles(next.settings))
}

// gatewayProblems is what status shows of the gateway, if there is one.
func (d *daemon) gatewayProblems() []problem.Problem {
	if d.gateway == nil {
		return nil
	}
	var problems []problem.Problem
	if err := d.gateway.ListenError(); err != nil {
		problems = append(problems, problem.Problem{Code: problem.GatewayClosed,
			Message: "the gateway is not listening, so its callers cannot reach Consul: " + err.Error()})
	}
	problems = append(problems, d.xdsProblems()...)
	for _, fault := range d.gateway.KeyFaults() {
		problems = append(problems, problem.Problem{Code: problem.GatewayKey, Message: fault.Message, Role: fault.Role})
	}
	if reached := d.gateway.LimitsReached(); len(reached) > 0 {
		problems = append(problems, problem.New(problem.GatewayFull,
			"the gateway turned callers away in the last minute, at its limit of %s; "+
				"find who holds the connections with `ss -p`, and stop it or point it at the Consul agent itself",
			strings.Join(reached, ", and of ")))
	}
	return problems
}

func (d *daemon) xdsProblems() []problem.Problem {
	const cannot = "the gateway cannot serve Envoy: "
	switch err := d.gateway.AgentError(); {
	case d.settings().GatewayGRPC == "":
	case d.reports.read().Observed && d.mesh.xdsServer().Addr == "":
		return []problem.Problem{problem.New(problem.GatewayClosed,
			cannot+"the agent has no xDS port; set ports.grpc in Consul's configuration, or remove gateway_grpc")}
	case err != nil:
		return []problem.Problem{problem.New(problem.GatewayClosed,
			cannot+"the agent's xDS port gives no answer at %v; check consul_grpc_addr and Consul's TLS settings", err)}
	}
	return nil
}

// endStreamsOn is told of each token before it is revoked.
func (d *daemon) endStreamsOn(token secret.Token) {
	if d.gateway != nil {
		d.gateway.EndStreamsOn(token)
	}
}

func (d *daemon) gatewayBackend(agent config.Server) (backend gateway.Backend, err error) {
	backend.Own, err = d.network.Endpoint(agent)
	if err == nil {
		backend.Anonymous, err = d.network.AnonymousEndpoint(agent)
	}
	return backend, err
}

// namedKeyFiles lists the key file of each name that has one.
func (d *daemon) namedKeyFiles(settings *config.Settings) (list []gateway.Named) {
	for _, t := range settings.Tokens() {
		if t.GatewayKeyFile != "" {
			list = append(list, gateway.Named{Role: t.Name, KeyFile: t.GatewayKeyFile, Tokens: d.provide(t.Name)})
		}
	}
	return list
}

// tokenProvider gives the gateway the keeper of a name as it is now. It returns nil while the daemon is starting.
type tokenProvider func() *tokens.Keeper

func (d *daemon) provide(name string) tokenProvider {
	return func() *tokens.Keeper { return d.lendingKeepers().Get(name) }
}

// lendingKeepers are the verified ones, since the stored leases may be those of the machine that
// this one was cloned from. But if no token has the right to ask the agent its name, that may
// last, and the gateway's callers get the tokens that there are.
func (d *daemon) lendingKeepers() *tokenset.Keepers {
	if verified := d.keepers.Verified(); verified.Started() {
		return verified
	}
	noReader := func(p problem.Problem) bool { return p.Message == errNoReader.Error() }
	if slices.ContainsFunc(d.reports.read().Problems, noReader) {
		return d.keepers.Now()
	}
	return &tokenset.Keepers{}
}

func (p tokenProvider) Current() (secret.Token, bool) {
	keeper := p()
	if keeper == nil {
		return secret.Token{}, false
	}
	state := keeper.State()
	return state.Current, state.Ready
}

func (p tokenProvider) Suspect() {
	if keeper := p(); keeper != nil {
		keeper.Suspect()
	}
}

func (p tokenProvider) TimeLeft(token secret.Token) time.Duration {
	if keeper := p(); keeper != nil {
		return keeper.TimeLeft(token)
	}
	return 0
}
