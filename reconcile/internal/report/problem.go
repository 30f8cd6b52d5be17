package report

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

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
	return Problemf(CodeAgent, "%v; is the agent running at -consul-addr?", err)
}

// Needs adds the missing rule to a refusal.
func Needs(err error, role, rule string) error {
	if errors.Is(err, consul.ErrDenied) {
		return fmt.Errorf("%w; the %s token needs %s", err, role, rule)
	}
	return err
}

// Rule spells one rule of an ACL policy.
func Rule(resource, name, policy string) string {
	return consul.Right{Resource: resource, Segment: name, Access: policy}.Rule()
}

// WriteRule is the rule needed to register a service, or a node-level check.
func WriteRule(serviceName, node string) string {
	if serviceName == "" {
		return Rule("node", node, "write")
	}
	return Rule("service", serviceName, "write")
}

const (
	// NoticeFor is how long a problem that happened once stays in the report.
	NoticeFor  = time.Hour
	maxNotices = 100
)

// Notices keeps problems that happened once. It is safe for concurrent use.
type Notices struct {
	mu    sync.Mutex
	added map[Problem]time.Time
}

// Add keeps a problem for NoticeFor.
func (n *Notices) Add(problem Problem) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.added == nil {
		n.added = map[Problem]time.Time{}
	}
	if len(n.added) < maxNotices {
		n.added[problem] = time.Now()
	}
}

// List returns the problems that are still kept.
func (n *Notices) List() []Problem {
	n.mu.Lock()
	defer n.mu.Unlock()
	maps.DeleteFunc(n.added, func(_ Problem, at time.Time) bool { return time.Since(at) > NoticeFor })
	return slices.SortedFunc(maps.Keys(n.added), func(a, b Problem) int { return cmp.Compare(a.Message, b.Message) })
}
