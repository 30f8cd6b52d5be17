# The Consul policy of regkeep's cleanup token.
# This policy is for one node, so each node needs its own policy and, with Vault,
# its own role.

# See every service. Consul leaves the others out of its lists in silence.
service_prefix "" {
  policy = "read"
}

# Remove rows from the catalog.
node "client-1" {
  policy = "write"
}

# Ask the agent for its name and version.
agent "client-1" {
  policy = "read"
}
