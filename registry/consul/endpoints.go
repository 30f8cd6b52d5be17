package consul

import (
	"fmt"
	"slices"
	"strings"

	"regkeep/tokens/secret"
)

// Use says what needs an endpoint.
type Use string

// The uses. Those of commands fail at once, with ErrBlocked, so the daemon does not report them.
// Nor does it report those of outages, without which an outage is only described less well.
const (
	ForEveryNode   Use = "Every node"
	ForSecondary   Use = "A secondary datacenter"
	ForLogins      Use = "`consul_login_method`"
	ForSlots       Use = "`agent_slots`"
	ForDefaultSlot Use = "The slot `default`"
	ForFleet       Use = "`fleet_prefix`"
	ForOutages     Use = "Naming the cause of an outage"
	ForCommands    Use = "`cleanup`, `audit` and `fleet`"
	ForTokens      Use = "`audit`, `cleanup -tokens` and its undo"
)

// Endpoints returns the paths that this package requests. One that ends in a slash goes on with a name.
func Endpoints() map[Use][]string {
	return map[Use][]string{
		ForEveryNode: {
			"/v1/acl/token/self", authorizePath,
			"/v1/agent/self", "/v1/agent/services", "/v1/agent/checks", "/v1/agent/maintenance",
			"/v1/agent/service/", "/v1/agent/service/register", "/v1/agent/service/deregister/",
			"/v1/agent/service/maintenance/", "/v1/agent/health/service/id/",
			"/v1/agent/check/register", "/v1/agent/check/deregister/", "/v1/agent/check/update/", "/v1/agent/check/fail/",
			"/v1/catalog/node-services/", "/v1/catalog/node/", "/v1/catalog/register", "/v1/catalog/deregister",
			"/v1/health/node/",
		},
		ForSecondary:   {replicationPath},
		ForLogins:      {"/v1/acl/login", "/v1/acl/logout"},
		ForSlots:       {"/v1/agent/token/"},
		ForDefaultSlot: {"/v1/catalog/services"},
		ForFleet: {
			"/v1/kv/", "/v1/session/create", "/v1/session/renew/", "/v1/session/destroy/", "/v1/session/info/",
		},
		ForOutages:  {"/v1/status/leader", "/v1/session/info/"},
		ForCommands: {"/v1/agent/members", "/v1/agent/force-leave/", "/v1/catalog/nodes", "/v1/catalog/services", "/v1/health/state/any"},
		ForTokens: {
			"/v1/acl/tokens", "/v1/acl/token", "/v1/acl/token/", "/v1/acl/policy/", "/v1/acl/role/", "/v1/acl/auth-method/",
			"/v1/catalog/service/",
		},
	}
}

// CheckEndpoints returns ErrBlocked if the agent's configuration blocks an endpoint that every node
// needs, or one of the uses. It sends nothing.
func (s Self) CheckEndpoints(uses ...Use) error {
	uses = append([]Use{ForEveryNode}, uses...)
	if s.Secondary {
		uses = append(uses, ForSecondary)
	}
	var paths []string
	for _, use := range uses {
		for _, path := range Endpoints()[use] {
			if slices.ContainsFunc(s.BlockedEndpoints, func(prefix string) bool { return strings.HasPrefix(path, prefix) }) {
				paths = append(paths, path)
			}
		}
	}
	if len(paths) == 0 {
		return nil
	}
	return blocked(strings.Join(paths, " and "))
}

// blockedAnswer is how an agent answers a request that http_config.block_endpoints covers.
const blockedAnswer = "Endpoint is blocked by agent configuration"

// blocked is the error for a path. A reload of the agent does not change the list.
func blocked(path string) error {
	return secret.Explained(fmt.Errorf("%w, %s; take what covers it out of http_config.block_endpoints, "+
		"and restart Consul", ErrBlocked, path))
}
