package config

import (
	"slices"
	"strings"
)

// setting is one row of the table, tied to a field of one Settings.
type setting struct {
	name     string
	value    value
	commands []Command
	env      string
	usage    string // a word in backquotes names the flag's argument
}

func (s setting) key() string { return strings.ReplaceAll(s.name, "-", "_") }

func (s setting) takenBy(c Command) bool { return slices.Contains(s.commands, c) }

func table(s *Settings) []setting {
	var (
		all     = []Command{Agent, Cleanup, Doctor, Client}
		printer = []Command{Cleanup, Doctor, Client, Fleet}
		online  = []Command{Agent, Cleanup, Doctor}
		readers = []Command{Agent, Cleanup, Doctor, Fleet} // all that talk to Consul
		oneShot = []Command{Cleanup, Doctor}
		daemon  = []Command{Agent, Doctor} // doctor checks the daemon's set-up
	)
	rows := []setting{
		{"state-dir", text{&s.StateDir}, all, "", "the `DIR` of the daemon's state and control socket"},
		{"json", toggle{&s.JSON}, printer, "", "print the result as JSON"},
		{"log-level", text{&s.LogLevel}, online, "", "log at `LEVEL`: trace, debug, info, warn or error"},
		{"log-json", toggle{&s.LogJSON}, online, "", "log as JSON lines"},

		{"consul-addr", text{&s.ConsulAddr}, readers, "CONSUL_HTTP_ADDR", "the local Consul agent's `ADDR`: host:port, an http or https URL, or unix:///path"},
		{"consul-ssl", toggle{&s.ConsulSSL}, readers, "CONSUL_HTTP_SSL", "use HTTPS for a Consul address of the form host:port"},
		{"consul-data-dir", text{&s.ConsulDataDir}, online, "", "the Consul agent's data `DIR`, which is only read; by default the one that the agent names"},
		{"consul-namespace", text{&s.ConsulNamespace}, readers, "CONSUL_NAMESPACE", "keep to the Consul Enterprise namespace `NAME`"},
		{"consul-partition", text{&s.ConsulPartition}, readers, "CONSUL_PARTITION", "keep to the Consul Enterprise admin partition `NAME`"},

		{"token-file", text{&s.TokenFile}, readers, "CONSUL_HTTP_TOKEN_FILE", "follow the registration token in `FILE`"},
		{"vault-creds", text{&s.VaultCreds}, online, "", "get registration tokens from Vault at `PATH`, such as consul/creds/web"},
		{"consul-login-method", text{&s.ConsulLoginMethod}, online, "", "get registration tokens by logging in at the Consul auth method `NAME`"},
		{"consul-bearer-token-file", text{&s.ConsulBearerTokenFile}, online, "", "the `FILE` with the JWT for that login, which is read anew each time"},
		{"cleanup-token-file", text{&s.CleanupTokenFile}, online, "", "follow the cleanup token in `FILE`; without a cleanup token the registration token serves"},
		{"cleanup-vault-creds", text{&s.CleanupVaultCreds}, online, "", "get cleanup tokens from Vault at `PATH`"},
		{"cleanup-consul-login-method", text{&s.CleanupConsulLoginMethod}, online, "", "get cleanup tokens by logging in at the Consul auth method `NAME`"},
		{"cleanup-consul-bearer-token-file", text{&s.CleanupConsulBearerTokenFile}, online, "", "the `FILE` with the JWT for the cleanup token's login"},
		{"token-sink", text{&s.TokenSink}, daemon, "", "write each new registration token to `FILE`, atomically and with mode 0600"},
		{"token-sink-group", text{&s.TokenSinkGroup}, daemon, "", "give the sink the `GROUP` and mode 0640"},
		{"token-sink-template", template{&s.TokenSinkTemplate}, daemon, "", "write `TEXT` to the sink, with {token} replaced by the token"},
		{"agent-slots", slots{list{&s.AgentSlots}}, daemon, "", "put each new registration token in the Consul agent's `SLOT`, such as agent or default; repeatable"},
		{"agent-tokens-file", text{&s.AgentTokensFile}, daemon, "", "keep the tokens of the agent's slots in the Consul configuration `FILE` too, for its reloads and starts"},
		{"default-slot-writer", text{&s.DefaultSlotWriter}, daemon, "", "let the token `NAME` go in the slot default although it can write; every caller without a token then has its rights and its secret"},
		{"on-rotate", text{&s.OnRotate}, daemon, "", "run the shell `COMMAND` for each new registration token; the old one is kept until it succeeds"},
		{"rotate-every", duration{&s.RotateEvery}, daemon, "", "replace a token from Vault or a Consul login at least once every `DURATION`"},
		{"overlap", duration{&s.Overlap}, daemon, "", "let a replaced token live for `DURATION` after its entries have moved, cut to fit the lease"},

		{"vault-addr", text{&s.VaultAddr}, online, "VAULT_ADDR", "Vault's `ADDR`: an http or https URL, or unix:///path"},
		{"vault-namespace", text{&s.VaultNamespace}, online, "VAULT_NAMESPACE", "use the Vault Enterprise namespace `NAME`"},
		{"vault-auth", vaultAuth{text{&s.VaultAuth}}, online, "", "log in to Vault by `METHOD`: token, approle, jwt, kubernetes, cert or proxy; if not given, token or approle"},
		{"vault-auth-role", text{&s.VaultAuthRole}, online, "", "log in as the role `NAME`, or accept a wrapped secret ID only from it"},
		{"vault-auth-mount", text{&s.VaultAuthMount}, online, "", "the `PATH` under auth/ at which the method is mounted; if not given, its name"},
		{"vault-jwt-file", text{&s.VaultJWTFile}, online, "", "log in to Vault with the JWT in `FILE`; if not given, kubernetes uses the pod's"},
		{"vault-token-file", text{&s.VaultTokenFile}, online, "", "follow the Vault token in `FILE`, in place of VAULT_TOKEN"},
		{"vault-role-id-file", text{&s.VaultRoleIDFile}, online, "", "log in to Vault with the AppRole role ID in `FILE`"},
		{"vault-secret-id-file", text{&s.VaultSecretIDFile}, online, "", "log in to Vault with the AppRole secret ID in `FILE`"},
		{"vault-secret-id-wrapped", toggle{&s.VaultSecretIDWrapped}, online, "", "the secret ID file holds a wrapping token"},
		{"spend-credential", toggle{&s.SpendCredential}, oneShot, "", "use a wrapping token or a secret ID although it may be good for one use only"},
		{"vault-approle-mount", text{&s.VaultAppRoleMount}, online, "", "the `PATH` under auth/ at which AppRole is mounted"},

		{"nomad-addr", text{&s.NomadAddr}, online, "NOMAD_ADDR", "Nomad's `ADDR`: host:port, an http or https URL, or unix:///path; without it Nomad is not consulted"},
		{"nomad-region", text{&s.NomadRegion}, online, "NOMAD_REGION", "ask the Nomad region `NAME`"},
		{"nomad-node-id", text{&s.NomadNodeID}, online, "", "this node's `ID` in Nomad, for when Nomad cannot be asked for it"},
		{"nomad-token-file", text{&s.NomadTokenFile}, online, "", "follow the Nomad token in `FILE`, in place of NOMAD_TOKEN"},

		{"adopt", list{&s.Adopt}, daemon, "", "rescue entries whose ID matches `GLOB` from other people's dead or expiring tokens; repeatable"},
		{"adopt-services", list{&s.AdoptServices}, daemon, "", "as -adopt, for services whose name matches `GLOB`; repeatable"},
		{"exclude", list{&s.Exclude}, online, "", "never move or delete entries whose ID matches `GLOB`; repeatable, and adds to the file's list"},
		{"services-dir", text{&s.ServicesDir}, daemon, "", "register the Consul service definition files in `DIR`"},
		{"dry-run", toggle{&s.DryRun}, daemon, "", "report everything, but write nothing to Consul or the sink and run no command"},
		{"real-time", toggle{&s.RealTime}, daemon, "", "ask for real-time priority for the race guard; with -real-time=false it misses more of the owners' writes on a busy machine"},
		{"gc", toggle{&s.GC}, daemon, "", "delete orphans; with -gc=false entries are only moved"},
		{"grace", givenDuration{duration{&s.Grace}}, online, "", "delete only when the evidence has held for `DURATION` (default 5s; 30s in the daemon, except for catalog-only orphans)"},
		{"max-deletes", count{&s.MaxDeletes}, online, "", "if more than `N` deletes in one pass rest on absence alone, do none of them"},
		{"include-lost", toggle{&s.IncludeLost}, online, "", "count allocations that Nomad has lost as dead, though they may still be serving"},

		{"gateway", text{&s.Gateway}, daemon, "", "serve the gateway at `ADDR`: unix:///path or a loopback host:port"},
		{"gateway-key-file", text{&s.GatewayKeyFile}, daemon, "", "the `FILE` with the key that the gateway swaps for the current token"},
		{"fleet-prefix", keyPrefix{text{&s.FleetPrefix}}, []Command{Agent, Doctor, Fleet}, "", "each node's summary is kept under `PREFIX` in Consul's KV store, such as regkeep/fleet"},
		{"fleet-ttl", sessionTTL{duration{&s.FleetTTL}}, daemon, "", "a daemon that has died is missing after one to two times `DURATION`"},
		{"http", text{&s.HTTP}, daemon, "", "serve /metrics, /healthz and /readyz at `ADDR`, a host:port"},
	}
	for _, srv := range s.servers() {
		env, title, t := strings.ToUpper(srv.name)+"_", srv.title, srv.tls
		skipVerify := env + "SKIP_VERIFY"
		takers := online
		if srv.name == "consul" {
			skipVerify, takers = consulVerifyEnv, readers
		}
		rows = append(rows, []setting{
			{srv.name + "-ca-file", text{&t.CAFile}, takers, env + "CACERT", "verify " + title + " with the CA certificates in `FILE`"},
			{srv.name + "-ca-path", text{&t.CAPath}, takers, env + "CAPATH", "verify " + title + " with the CA certificates in `DIR`"},
			{srv.name + "-cert-file", text{&t.CertFile}, takers, env + "CLIENT_CERT", "present the client certificate in `FILE` to " + title},
			{srv.name + "-key-file", text{&t.KeyFile}, takers, env + "CLIENT_KEY", "the `FILE` with the key of the client certificate for " + title},
			{srv.name + "-tls-server-name", text{&t.ServerName}, takers, env + "TLS_SERVER_NAME", "expect `NAME` in " + title + "'s certificate"},
			{srv.name + "-tls-skip-verify", toggle{&t.SkipVerify}, takers, skipVerify, "do not verify " + title + "'s certificate (unsafe)"},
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
	for _, prefix := range []string{"", cleanupPrefix} {
		file, creds := prefix+"token-file", prefix+"vault-creds"
		pairs = append(pairs, [2]string{file, creds})
		for _, login := range []string{prefix + "consul-login-method", prefix + "consul-bearer-token-file"} {
			pairs = append(pairs, [2]string{file, login}, [2]string{creds, login})
		}
	}
	return pairs
}
