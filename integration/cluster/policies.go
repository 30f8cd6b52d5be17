package cluster

import (
	"fmt"
	"strings"
)

// RegistrationPolicy is the least that regkeep's registration token needs to
// move services. Node-level checks need [NodeChecksPolicy] as well.
func RegistrationPolicy(node string) string {
	return fmt.Sprintf(`
service_prefix "" { policy = "write" }
node %[1]q { policy = "read" }
agent %[1]q { policy = "read" }
`, node)
}

// NodeChecksPolicy is [RegistrationPolicy] for a node with node-level checks.
func NodeChecksPolicy(node string) string {
	return fmt.Sprintf(`
service_prefix "" { policy = "write" }
node %[1]q { policy = "write" }
agent %[1]q { policy = "read" }
`, node)
}

// CleanupPolicy is the least that regkeep's cleanup token needs.
func CleanupPolicy(node string) string {
	return fmt.Sprintf(`
service_prefix "" { policy = "read" }
node %[1]q { policy = "write" }
agent %[1]q { policy = "read" }
`, node)
}

// BlindCleanupPolicy is [CleanupPolicy] without the right to read services.
// Consul answers such a token with empty lists rather than errors.
func BlindCleanupPolicy(node string) string {
	return fmt.Sprintf(`
node %[1]q { policy = "write" }
agent %[1]q { policy = "read" }
`, node)
}

// AgentPolicy is what Consul recommends for an agent's own token.
func AgentPolicy(node string) string {
	return fmt.Sprintf(`
service_prefix "" { policy = "read" }
node %q { policy = "write" }
`, node)
}

// VaultPolicy is the least that regkeep needs, on top of Vault's default
// policy, to get and give back tokens of the given Consul roles.
func VaultPolicy(roles ...string) string {
	var policy strings.Builder
	for _, role := range roles {
		fmt.Fprintf(&policy, `
path "consul/creds/%[1]s" { capabilities = ["read"] }
path "sys/leases/revoke" {
  capabilities       = ["update"]
  allowed_parameters = { lease_id = ["consul/creds/%[1]s/*"], sync = [] }
}
`, role)
	}
	return policy.String()
}

// NomadPolicy is the least that regkeep needs to judge allocations.
const NomadPolicy = `
node { policy = "read" }
namespace "*" { capabilities = ["read-job"] }
`
