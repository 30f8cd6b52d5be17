package report

import (
	"errors"
	"fmt"

	"regkeep/registry/consul"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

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
func WriteRule(serviceName, node string) string { return consul.RightToWrite(serviceName, node).Rule() }

// AgentDown is the problem that the local agent gave no usable answer.
func AgentDown(err error) problem.Problem {
	if errors.Is(err, consul.ErrTooMany) {
		return problem.New(problem.ConsulAgent, "%v; the agent is up but past a limit: "+
			"find what holds connections to it, or raise limits.http_max_conns_per_client or limits.rpc_rate", err)
	}
	const step = "start the Consul agent, or correct -consul-addr. If it runs but does not listen yet, " +
		"read `journalctl -u consul`, and see \"Consul will not start\" in the runbook"
	return problem.New(problem.ConsulAgent, "%s", secret.Advise(err.Error(), err, step))
}
