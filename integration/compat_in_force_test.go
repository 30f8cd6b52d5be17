package integration

import (
	"fmt"
	"maps"
	"strings"

	"regkeep/agent/config"
	"regkeep/tokens"
)

// The record of the settings has keys, as users write them. This file says where the product takes
// each key's value from. It does not use the table of settings, so a row that is tied wrongly shows.

// keysInForce returns the value of every key outside a block, as key=value.
func keysInForce(s *config.Settings) []string {
	login, rules := s.Vault.Login, s.Rules
	keys := object{
		"state_dir": s.StateDir, "json": s.JSON, "log_level": s.LogLevel, "log_json": s.LogJSON,
		"consul_ssl": s.Consul.SSL, "consul_data_dir": s.DataDir().Path, "real_time": !s.DataDir().NoRealTime,
		"consul_namespace": s.Consul.Namespace, "consul_partition": s.Consul.Partition,
		"agent_tokens_file": s.AgentTokensFile, "default_slot_writer": s.DefaultSlotWriter,
		"vault_namespace": s.Vault.Namespace, "spend_credential": s.SpendCredential,
		"vault_auth": login.Auth, "vault_auth_role": login.Role, "vault_auth_mount": login.Mount,
		"vault_jwt_file": login.JWTFile, "vault_token_file": login.TokenFile,
		"vault_role_id_file": login.RoleIDFile, "vault_secret_id_file": login.SecretIDFile,
		"vault_secret_id_wrapped": login.SecretIDWrapped, "vault_approle_mount": login.AppRoleMount,
		"nomad_region": s.Nomad.Region, "nomad_node_id": s.Nomad.NodeID, "nomad_token_file": s.Nomad.TokenFile,
		"adopt": rules.Adopt, "exclude": rules.Exclude, "grace": rules.Grace,
		"max_deletes": rules.MaxDeletes, "include_lost": rules.IncludeLost, "dry_run": s.DryRun, "gc": s.GC,
		"gateway": s.Gateway, "http": s.HTTP, "fleet_prefix": s.FleetPrefix, "fleet_ttl": s.FleetTTL,
	}
	for name, server := range map[string]config.Server{
		"consul": s.Consul.Server, "vault": s.Vault.Server, "nomad": s.Nomad.Server,
	} {
		tls := server.TLS
		maps.Copy(keys, object{
			name + "_addr": server.Addr, name + "_ca_file": tls.CAFile, name + "_ca_path": tls.CAPath,
			name + "_cert_file": tls.CertFile, name + "_key_file": tls.KeyFile,
			name + "_tls_server_name": tls.ServerName, name + "_tls_skip_verify": tls.SkipVerify,
		})
	}
	maps.Copy(keys, tokenInForce(s.Token("registration")))
	maps.Copy(keys, sourceInForce("cleanup_", s.Token("cleanup")))
	return asLines(keys)
}

// blockInForce returns the name and the keys of a token block.
func blockInForce(t config.Token) object {
	keys := tokenInForce(t)
	keys["name"], keys["extend_workloads"] = t.Name, t.ExtendWorkloads
	return keys
}

// tokenInForce returns the keys of a block that have a flat form too.
func tokenInForce(t config.Token) object {
	keys := sourceInForce("", t)
	maps.Copy(keys, object{
		"rotate_every": t.RotateEvery, "overlap": t.Overlap, "on_rotate": t.OnRotate, "agent_slots": t.AgentSlots,
		"token_sink": t.TokenSink, "token_sink_group": t.TokenSinkGroup, "token_sink_template": t.TokenSinkTemplate,
		"services_dir": t.ServicesDir, "gateway_key_file": t.GatewayKeyFile, "adopt_services": t.AdoptServices,
	})
	return keys
}

func sourceInForce(prefix string, t config.Token) object {
	keys := object{}
	for _, kind := range tokens.SourceKinds() {
		for i, key := range kind.Keys {
			name := prefix + strings.ReplaceAll(key.Name, "-", "_")
			keys[name] = ""
			if kind == t.Kind {
				keys[name] = t.Args[i]
			}
		}
	}
	return keys
}

func asLines(keys object) (lines []string) {
	for key, value := range keys {
		lines = append(lines, fmt.Sprintf("%s=%v", key, value))
	}
	return lines
}
