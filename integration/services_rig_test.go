package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// serviceNode has the block "services", with the roles and policies that init prints.
type serviceNode struct {
	*namedNode
	gateway string
	daemon  *cluster.Daemon
}

// newServiceNode gives the block the keys. Its adoption rule is "*".
func newServiceNode(t testing.TB, keys string) *serviceNode {
	t.Helper()
	n := &serviceNode{namedNode: newNamedNode(t)}
	n.gateway = n.ClaimHost() + ":18502"
	n.add("cleanup", time.Hour, "")
	n.flat = fmt.Sprintf("overlap = \"0s\"\ntoken \"services\" {\nvault_creds = \"consul/creds/svc-{service}\"\nadopt_services = [\"*\"]\n%s\n}\n", keys)
	if strings.Contains(keys, "extend_workloads") {
		n.flat += fmt.Sprintf("gateway = %q\n", n.gateway)
	}
	return n
}

// makeRoles runs the printed commands.
func (n *serviceNode) makeRoles(flags []string) {
	n.t.Helper()
	n.writeConfig()
	script := n.Init("vault-roles", append([]string{"-config", n.config}, flags...)...)
	if result := runVaultScript(n.Cluster, n.vault, script); result.Code != 0 {
		n.t.Fatalf("%s\n%s", script, result)
	}
}

func (n *serviceNode) startDaemon(flags ...string) *cluster.Daemon {
	n.t.Helper()
	n.extraPolicies = []string{"regkeep-services"}
	n.daemon = n.start(flags...)
	return n.daemon
}

func serviceFlags(names ...string) (flags []string) {
	for _, name := range names {
		flags = append(flags, "-service", name)
	}
	return flags
}

// waitOnRole waits until the entries are on living tokens of a Vault role, and returns the last.
func (n *serviceNode) waitOnRole(role string, keys ...string) (token cluster.Token) {
	n.t.Helper()
	cluster.Eventually(n.t, fmt.Sprint(keys, " are on ", role), func() error {
		stored := n.Agent.Stored()
		for _, key := range keys {
			token = stored[key].Token
			if got := n.roleOf(token); got != role {
				return fmt.Errorf("%s is on a token of %q", key, got)
			}
		}
		return nil
	})
	n.Secret("a service's lease", token.Secret)
	return token
}

func (n *serviceNode) waitLeases(role string, want int) {
	n.t.Helper()
	cluster.Eventually(n.t, fmt.Sprint(role, " has ", want, " leases"), func() error {
		if leases := n.vault.Leases(role); len(leases) != want {
			return fmt.Errorf("it has %v", leases)
		}
		return nil
	})
}

// viaGateway returns a client that presents a token to the gateway.
func (n *serviceNode) viaGateway(token cluster.Token) cluster.Client {
	client := n.Agent.As(token.Secret)
	client.URL = "http://" + n.gateway
	return client
}
