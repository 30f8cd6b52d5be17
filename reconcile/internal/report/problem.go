package report

import (
	"errors"
	"fmt"

	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// Problem is something wrong that regkeep cannot mend by itself.
type Problem = secret.Problem

// Problem codes. They are stable.
const (
	CodeAgent      = "consul-agent"
	CodeServers    = "consul-servers"
	CodeDataDir    = "data-dir"
	CodePermission = "permission"
	CodeNomad      = "nomad"
	CodeDeclared   = "services-dir"
	CodeRestore    = "restore"
	CodeRace       = "race"
	CodeState      = "state"
	CodeOrphan     = "orphan"
	CodeNode       = "node"
	CodeScope      = "scope"
	CodeHeartbeat  = "heartbeat"
	CodeFight      = "fight"
	CodeAgentToken = "agent-token"
	CodeCapped     = "max-deletes"
)

// Problemf makes a problem.
func Problemf(code, format string, args ...any) Problem {
	return Problem{Code: code, Message: fmt.Sprintf(format, args...)}
}

// AgentDown is the problem that the local agent gave no usable answer.
func AgentDown(err error) Problem {
	if errors.Is(err, consul.ErrTooMany) {
		return Problemf(CodeAgent, "%v; the agent is up but past a limit: find what holds connections to it, or raise limits.http_max_conns_per_client or limits.rpc_rate", err)
	}
	return Problem{Code: CodeAgent, Message: secret.Advise(err.Error(), err, "is the agent running at -consul-addr?")}
}
