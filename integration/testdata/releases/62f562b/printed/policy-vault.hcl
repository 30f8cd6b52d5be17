# The Vault policy of regkeep's login, on top of Vault's default policy.

path "consul/creds/web" {
  capabilities = ["read"]
}

path "consul/creds/cleanup" {
  capabilities = ["read"]
}

# allowed_parameters confines these to the leases of the paths above. A rule with
# the lease in its path would not, because a lease_id parameter overrides the path.
path "sys/leases/renew" {
  capabilities       = ["update"]
  allowed_parameters = { lease_id = ["consul/creds/web/*", "consul/creds/cleanup/*"] }
}

path "sys/leases/revoke" {
  capabilities       = ["update"]
  allowed_parameters = { lease_id = ["consul/creds/web/*", "consul/creds/cleanup/*"] }
}
