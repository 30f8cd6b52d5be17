# regkeep's settings, usually at /etc/regkeep/regkeep.hcl. Each key is a flag of
# `regkeep agent` with underscores. SIGHUP reloads this file.
#
# Check it, as the Consul agent's user:
#   regkeep doctor -config /etc/regkeep/regkeep.hcl

# The intent log, the leases and the control socket.
state_dir = "/var/lib/regkeep"

# The Consul agent on this machine, and the data_dir of its configuration, which
# regkeep only reads.
consul_addr     = "127.0.0.1:8500"
consul_data_dir = "/opt/consul"

# The registration token, to which entries are moved. Follow a file that something
# else keeps fresh, or let regkeep get tokens from Vault: one or the other.
# Its policy: regkeep init policy-registration
token_file = "/etc/regkeep/consul-token"
# vault_creds = "consul/creds/regkeep"

# The cleanup token, which removes orphans from the catalog. Without one the
# registration token is used. Its policy: regkeep init policy-cleanup
# cleanup_token_file = "/etc/regkeep/cleanup-token"
# cleanup_vault_creds = "consul/creds/regkeep-cleanup"

# The Vault login, by a token file or by AppRole. Its policy: regkeep init policy-vault
# vault_addr = "https://active.vault.service.consul:8200"
# vault_token_file = "/etc/regkeep/vault-token"
# vault_role_id_file = "/etc/regkeep/role-id"
# vault_secret_id_file = "/etc/regkeep/secret-id"

# Hand each new token on: write it to a file, then run a command. The old token
# is revoked once the command has succeeded and the overlap has passed.
# token_sink = "/run/regkeep/consul-token"
# on_rotate = "systemctl --no-ask-password try-restart nomad.service"
# overlap = "1m"

# Rescue what Nomad registered when the token it is on dies or is about to, even
# if regkeep never held that token. Revoking Nomad's Consul token then no longer
# cuts this node's services off. Without this they are only reported as stranded.
adopt = ["_nomad-*"]

# Entries that are never moved or deleted.
# exclude = ["legacy-*"]

# With Nomad's address, the services of dead allocations are removed too.
# Its policy: regkeep init policy-nomad
# nomad_addr = "127.0.0.1:4646"
# nomad_token_file = "/etc/regkeep/nomad-token"

# /metrics, /healthz and /readyz. Alert rules: regkeep init alerts
# http = "127.0.0.1:9180"

# For the first day: report everything in `regkeep status`, and write nothing to Consul.
# dry_run = true
