# The Consul policy of the token "payments".

# Register these services, and mend their catalog rows.
service_prefix "payments-" {
  policy = "write"
}

# Read catalog rows, as a move with tag override, a proxy or an alias check does.
node_prefix "" {
  policy = "read"
}
