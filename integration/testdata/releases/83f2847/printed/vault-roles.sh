#!/bin/sh
# Makes a Vault role for each service of the services block. Its tokens can write that
# service and its sidecar, and no other. Run it with an administrator's VAULT_TOKEN.
set -e

vault write consul/roles/svc-api service_identities=api ttl=1h max_ttl=24h

# Give regkeep's login this policy too. It replaces the last one, so name every service of the fleet.
vault policy write regkeep-services - <<'END'
# The Vault policy of regkeep's login, on top of Vault's default policy.

path "consul/creds/svc-api" {
  capabilities = ["read"]
}

# allowed_parameters confines these to the leases of the paths above. A rule with
# the lease in its path would not, because a lease_id parameter overrides the path.
path "sys/leases/renew" {
  capabilities       = ["update"]
  allowed_parameters = { lease_id = ["consul/creds/svc-api/*"] }
}

path "sys/leases/revoke" {
  capabilities       = ["update"]
  allowed_parameters = { lease_id = ["consul/creds/svc-api/*"] }
}
END
