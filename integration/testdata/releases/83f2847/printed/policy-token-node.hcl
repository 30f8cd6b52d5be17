# The Consul policy of the token "node".

# The agent keeps its node in the catalog.
node "client-1" {
  policy = "write"
}

# The agent compares the catalog with what it holds.
service_prefix "" {
  policy = "read"
}
