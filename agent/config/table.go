package config

import (
	"slices"
	"strings"

	"regkeep/registry"
	"regkeep/tokens"
)

// setting is one row of the table, tied to a field of one Settings.
type setting struct {
	name     string
	value    value
	commands []Command
	env      string
	usage    string // a word in backquotes names the flag's argument
}

func (s setting) key() string { return asKey(s.name) }

func asKey(flag string) string { return strings.ReplaceAll(flag, "-", "_") }

func (s setting) takenBy(c Command) bool { return slices.Contains(s.commands, c) }

// The commands that take a setting.
var (
	all     = []Command{Agent, Cleanup, Doctor, Client}
	filed   = []Command{Agent, Cleanup, Doctor, Client, Fleet} // all that read the file
	ofVault = []Command{Agent, Cleanup, Doctor, Admin, Audit}
	printer = []Command{Cleanup, Doctor, Client, Fleet, Audit}
	online  = []Command{Agent, Cleanup, Doctor}
	readers = []Command{Agent, Cleanup, Doctor, Fleet, Admin, Audit} // all that talk to Consul
	judges  = []Command{Agent, Cleanup, Doctor, Audit}               // all that look for orphans
	ofLeaks = []Command{Cleanup, Audit}
	oneShot = []Command{Cleanup, Doctor}
	daemon  = []Command{Agent, Doctor} // doctor checks the daemon's set-up
)

// table lists every flag, and every key outside a block.
func table(s *Settings) []setting {
	registration, cleanup := shorthands(registry.RegistrationRole), shorthands(registry.CleanupRole)
	return slices.Concat(registration, cleanup, s.scheduleKeys(), s.nodeKeys())
}

// nodeKeys are the settings that belong to no one token.
func (s *Settings) nodeKeys() []setting {
	rows := []setting{
		{"state-dir", text{&s.StateDir}, all, "", "the `DIR` of the daemon's state and control socket"},
		{"config-dir", text{&s.ConfigDir}, online, "",
			"read more token blocks from the *.hcl and *.json files in `DIR`"},
		{"node-name", text{&s.Consul.NodeName}, filed, "",
			"the Consul node's `NAME`, which replaces {node} in the settings; by default the host name"},
		{"json", toggle{&s.JSON}, printer, "", "print the result as JSON"},
		{"log-level", text{&s.LogLevel}, online, "", "log at `LEVEL`: trace, debug, info, warn or error"},
		{"log-json", toggle{&s.LogJSON}, online, "", "log as JSON lines"},

		{"consul-addr", text{&s.Consul.Addr}, readers, "CONSUL_HTTP_ADDR", "the local Consul agent's `ADDR`: host:port, an http or https URL, or unix:///path"},
		{"consul-ssl", toggle{&s.Consul.SSL}, readers, "CONSUL_HTTP_SSL", "use HTTPS for a Consul address of the form host:port"},
		{"consul-data-dir", text{&s.ConsulDataDir}, online, "", "the Consul agent's data `DIR`, which is only read; by default the one that the agent names"},
		{"consul-namespace", text{&s.Consul.Namespace}, readers, "CONSUL_NAMESPACE", "keep to the Consul Enterprise namespace `NAME`"},
		{"consul-partition", text{&s.Consul.Partition}, readers, "CONSUL_PARTITION", "keep to the Consul Enterprise admin partition `NAME`"},

		{"agent-tokens-file", path{text{&s.AgentTokensFile}, written}, daemon, "", "keep the tokens of the agent's slots in the Consul configuration `FILE` too, for its reloads and starts"},
		{"default-slot-writer", text{&s.DefaultSlotWriter}, daemon, "", "let the token `NAME` go in the slot default although it can write; every caller without a token then has its rights and its secret"},

		{"vault-addr", text{&s.Vault.Addr}, ofVault, "VAULT_ADDR", "Vault's `ADDR`: an http or https URL, or unix:///path"},
		{"vault-namespace", text{&s.Vault.Namespace}, ofVault, "VAULT_NAMESPACE", "use the Vault Enterprise namespace `NAME`"},
		{"vault-auth", vaultAuth{text{&s.Vault.Login.Auth}}, online, "", "log in to Vault by `METHOD`: token, approle, jwt, kubernetes, cert or proxy; if not given, token or approle"},
		{"vault-auth-role", text{&s.Vault.Login.Role}, online, "", "log in as the role `NAME`, or accept a wrapped secret ID only from it"},
		{"vault-auth-mount", text{&s.Vault.Login.Mount}, online, "", "the `PATH` under auth/ at which the method is mounted; if not given, its name"},
		{"vault-jwt-file", file(&s.Vault.Login.JWTFile), online, "", "log in to Vault with the JWT in `FILE`; if not given, kubernetes uses the pod's"},
		{"vault-token-file", file(&s.Vault.Login.TokenFile), judges, "", "follow the Vault token in `FILE`, in place of VAULT_TOKEN"},
		{"vault-role-id-file", file(&s.Vault.Login.RoleIDFile), online, "", "log in to Vault with the AppRole role ID in `FILE`"},
		{"vault-secret-id-file", file(&s.Vault.Login.SecretIDFile), online, "", "log in to Vault with the AppRole secret ID in `FILE`"},
		{"vault-secret-id-wrapped", toggle{&s.Vault.Login.SecretIDWrapped}, online, "", "the secret ID file holds a wrapping token"},
		{"spend-credential", toggle{&s.SpendCredential}, oneShot, "", "use a wrapping token or a secret ID although it may be good for one use only"},
		{"vault-approle-mount", text{&s.Vault.Login.AppRoleMount}, online, "", "the `PATH` under auth/ at which AppRole is mounted"},

		{"nomad-addr", text{&s.Nomad.Addr}, judges, "NOMAD_ADDR", "Nomad's `ADDR`: host:port, an http or https URL, or unix:///path; without it Nomad is not consulted"},
		{"nomad-region", text{&s.Nomad.Region}, judges, "NOMAD_REGION", "ask the Nomad region `NAME`"},
		{"nomad-node-id", text{&s.Nomad.NodeID}, online, "", "this node's `ID` in Nomad, for when Nomad cannot be asked for it"},
		{"nomad-token-file", file(&s.Nomad.TokenFile), judges, "", "follow the Nomad token in `FILE`, in place of NOMAD_TOKEN"},

		{"adopt", list{(*[]string)(&s.Rules.Adopt)}, daemon, "", "rescue entries whose ID matches `GLOB` from other people's dead or expiring tokens; repeatable"},
		{"exclude", list{(*[]string)(&s.Rules.Exclude)}, judges, "", "never move or delete entries whose ID matches `GLOB`; repeatable, and adds to the file's list"},
		{"dry-run", toggle{&s.DryRun}, daemon, "", "report everything, but write nothing to Consul or the sink and run no command"},
		{"real-time", toggle{&s.RealTime}, daemon, "", "ask for real-time priority for the race guard; with -real-time=false it misses more of the owners' writes on a busy machine"},
		{"gc", toggle{&s.GC}, daemon, "", "delete orphans; with -gc=false entries are only moved"},
		{"grace", givenDuration{duration{&s.Rules.Grace}}, judges, "", "delete only when the evidence has held for `DURATION` (default 5s; 30s in the daemon, except for catalog-only orphans)"},
		{"max-deletes", count{&s.Rules.MaxDeletes}, online, "", "if more than `N` deletes in one pass rest on absence alone, do none of them"},
		{"include-lost", toggle{&s.Rules.IncludeLost}, judges, "", "count allocations that Nomad has lost as dead, though they may still be serving"},

		{"min-age", duration{&s.Leaks.MinAge}, ofLeaks, "", "take no token for leaked that is younger than `DURATION`"},
		{"vault-mount", text{&s.Leaks.VaultMount}, ofLeaks, "", "look for the tokens that Vault's Consul engine at `PATH` has left without a lease"},
		{"auth-method", list{&s.Leaks.AuthMethods}, ofLeaks, "", "your word that only this Nomad logs in at Consul's auth method `NAME`, if its keys cannot be compared; repeatable"},

		{"gateway", text{&s.Gateway}, daemon, "", "serve the gateway at `ADDR`: unix:///path or a loopback host:port"},
		{"gateway-grpc", text{&s.GatewayGRPC}, daemon, "", "serve Envoy's xDS streams at `ADDR`: unix:///path or a loopback host:port"},
		{"consul-grpc-addr", text{&s.ConsulGRPCAddr}, daemon, "", "the agent's xDS `ADDR`, for -gateway-grpc; by default the one that the agent names"},
		{"fleet-prefix", keyPrefix{text{&s.FleetPrefix}}, []Command{Agent, Doctor, Fleet, Audit}, "", "each node's summary is kept under `PREFIX` in Consul's KV store, such as regkeep/fleet"},
		{"fleet-ttl", sessionTTL{duration{&s.FleetTTL}}, daemon, "", "a daemon that has died is missing after one to two times `DURATION`"},
		{"http", text{&s.HTTP}, daemon, "", "serve /metrics, /healthz and /readyz at `ADDR`, a host:port"},
	}
	for _, srv := range s.servers() {
		env, title, t := strings.ToUpper(srv.Name)+"_", srv.Title, &srv.TLS
		skipVerify := env + "SKIP_VERIFY"
		takers := map[string][]Command{"consul": readers, "vault": ofVault, "nomad": judges}[srv.Name]
		if srv.Name == "consul" {
			skipVerify = consulVerifyEnv
		}
		rows = append(rows, []setting{
			{srv.Name + "-ca-file", text{&t.CAFile}, takers, env + "CACERT", "verify " + title + " with the CA certificates in `FILE`"},
			{srv.Name + "-ca-path", text{&t.CAPath}, takers, env + "CAPATH", "verify " + title + " with the CA certificates in `DIR`"},
			{srv.Name + "-cert-file", text{&t.CertFile}, takers, env + "CLIENT_CERT", "present the client certificate in `FILE` to " + title},
			{srv.Name + "-key-file", text{&t.KeyFile}, takers, env + "CLIENT_KEY", "the `FILE` with the key of the client certificate for " + title},
			{srv.Name + "-tls-server-name", text{&t.ServerName}, takers, env + "TLS_SERVER_NAME", "expect `NAME` in " + title + "'s certificate"},
			{srv.Name + "-tls-skip-verify", toggle{&t.SkipVerify}, takers, skipVerify, "do not verify " + title + "'s certificate (unsafe)"},
		}...)
	}
	return rows
}

// consulVerifyEnv is the one variable that says the opposite of its setting.
const consulVerifyEnv = "CONSUL_HTTP_SSL_VERIFY"

// exclusivePairs lists the settings that are alternatives to each other. Only the
// one given at the higher level is used.
func exclusivePairs() [][2]string {
	pairs := [][2]string{
		{"vault-auth-mount", "vault-approle-mount"},
		{"vault-token-file", "vault-role-id-file"},
		{"vault-token-file", "vault-secret-id-file"},
		{"consul-ca-file", "consul-ca-path"},
		{"vault-ca-file", "vault-ca-path"},
		{"nomad-ca-file", "nomad-ca-path"},
	}
	var earlier []tokens.SourceKey // of the other kinds of source
	for _, kind := range tokens.SourceKinds() {
		for _, b := range kind.Keys {
			for _, a := range earlier {
				pairs = append(pairs, [2]string{a.Name, b.Name},
					[2]string{cleanupPrefix + a.Name, cleanupPrefix + b.Name})
			}
		}
		earlier = append(earlier, kind.Keys...)
	}
	return pairs
}
