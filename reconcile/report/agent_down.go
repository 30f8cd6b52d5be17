package report

import (
	"errors"

	"regkeep/registry/consul"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// AgentDown is the problem that the local agent gave no usable answer.
func AgentDown(err error) problem.Problem {
	if errors.Is(err, consul.ErrTooMany) {
		return problem.New(problem.ConsulAgent, "%v; the agent is up but past a limit: "+
			"find what holds connections to it, or raise limits.http_max_conns_per_client or limits.rpc_rate", err)
	}
	return problem.New(problem.ConsulAgent, "%s", secret.Advise(err.Error(), err, "is the agent running at -consul-addr?"))
}
