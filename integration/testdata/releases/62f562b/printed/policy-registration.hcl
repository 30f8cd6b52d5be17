# The Consul policy of regkeep's registration token.
# This policy is for one node, so each node needs its own policy and, with Vault,
# its own role.

# Register services again under the new token, and mend their catalog rows.
service_prefix "" {
  policy = "write"
}

# Read the node's catalog rows. Moving node-level checks needs write: -node-checks.
node "client-1" {
  policy = "read"
}

# Ask the agent for its name and version.
agent "client-1" {
  policy = "read"
}
