package problem

// The codes of the problems of the node.
const (
	ConsulAgent   Code = "consul-agent"
	ConsulServers Code = "consul-servers"
	Nomad         Code = "nomad"
	Permission    Code = "permission"
	Node          Code = "node"
	AgentToken    Code = "agent-token"
	Heartbeat     Code = "heartbeat"
	Fight         Code = "fight"
	Scope         Code = "scope"
	Stalled       Code = "stalled"
	DataDir       Code = "data-dir"
	ServicesDir   Code = "services-dir"
	Orphan        Code = "orphan"
	MaxDeletes    Code = "max-deletes"
	Restore       Code = "restore"
	Race          Code = "race"
	State         Code = "state"
	Config        Code = "config"
	GatewayKey    Code = "gateway-key"
	GatewayClosed Code = "gateway-closed"
	GatewayFull   Code = "gateway-full"
	Proxy         Code = "proxy"
	Fleet         Code = "fleet"
)

// The codes of the problems of a token.
const (
	TokenFile       Code = "token-file"
	TokenInvalid    Code = "token-invalid"
	TokenUnverified Code = "token-unverified"
	TokenDead       Code = "token-dead"
	TokenExpiring   Code = "token-expiring"
	TokenCutOff     Code = "token-cut-off"
	TokenRevived    Code = "token-revived"
	MintLost        Code = "mint-lost"
	TokenRetiring   Code = "token-retiring"
	TokenShared     Code = "token-shared"
	TokenSink       Code = "token-sink"
	OnRotate        Code = "on-rotate"
	AgentSlot       Code = "agent-slot"
	Vault           Code = "vault"
	ConsulLogin     Code = "consul-login"
	ServiceTokens   Code = "service-tokens"
)

// Kind says what a code means, and what to do about it.
type Kind struct {
	Code            Code
	Meaning, Remedy string
}

// Kinds lists every code, in the order of the runbook.
func Kinds() []Kind {
	return []Kind{
		{ConsulAgent,
			"The agent gives no usable answer: it is down, TLS fails, or it blocks an endpoint",
			"Do what the message says, and run `systemctl status consul`"},
		{ConsulServers,
			"The servers give no usable answer, or have no leader. Or, in a secondary datacenter, ACL replication " +
				"has stopped",
			"Run `consul operator raft list-peers -stale`. For replication, run `consul members -wan`, and give " +
				"the servers a live `replication` token"},
		{Nomad, "Nomad gives no usable answer", "Run `nomad node status -self`, and check `nomad_addr`"},
		{Permission,
			"A token lacks a rule, or no token may write a frozen check's row",
			"Run `regkeep doctor`, which names the rule, and print the policy again"},
		{Node,
			"The servers do not see this agent alive, or have its name under another node ID. None of its " +
				"services is served",
			"Run `consul members` on a server, and see how it lists this node"},
		{AgentToken,
			"The agent's own token is missing, dead or lacks a rule",
			"Run `consul acl set-agent-token agent TOKEN`, and put the token in `acl.tokens.agent` of Consul's " +
				"configuration too. If regkeep keeps that slot, mend its source and run `regkeep rotate -name NAME`"},
		{Heartbeat,
			"The agent refuses a TTL check's heartbeats, or will, since their token ends",
			"Replace the allocation with `nomad alloc stop ALLOC`, or give the service's owner a living token"},
		{Fight,
			"Something keeps undoing regkeep's writes",
			"Find the entry in `regkeep log`, and stop the other writer or `exclude` the entry"},
		{Scope,
			"An entry is on one of regkeep's tokens, but regkeep may not move it",
			"Add the `adopt` rule that the message gives, and reload regkeep"},
		{Stalled,
			"The daemon has done no work for a minute, so the rest of its status is out of date",
			"Check that the disk answers, and run `systemctl restart regkeep`"},
		{DataDir,
			"Consul's data directory, or a file in it, cannot be used",
			"Check the path with `ls -l`, as the daemon's user. Mend a damaged file, and remove a copy"},
		{ServicesDir,
			"A file in a services directory is broken, or the agent refuses its service",
			"Mend the file, and check it with `regkeep doctor`"},
		{Orphan,
			"regkeep cannot tell whether an entry is an orphan, or cannot remove it",
			"Run `regkeep cleanup -id ID`, which shows the evidence"},
		{MaxDeletes,
			"So many services seem to be gone that regkeep deletes none. It may be asking the wrong Nomad, or the " +
				"services directory may have lost files",
			"List them with `regkeep cleanup`. If all are dead, add `-max-deletes N -apply`. For a services " +
				"directory, put the files back or raise `max_deletes`"},
		{Restore,
			"An entry lost its file in the agent's data directory, and was not restored",
			"Find the entry in `regkeep log`, and have its owner register it again"},
		{Race,
			"A service's owner changed it just as regkeep moved it, and that change may be lost",
			"Find the entry in `regkeep log`, and have its owner repeat the change"},
		{State,
			"The state cannot be written: nothing is deleted, and a restart forgets the newest leases. Or it was " +
				"damaged and is written anew, which shows for an hour",
			"Run `df /var/lib/regkeep`, and find what else writes there"},
		{Config,
			"The settings file was refused, and older settings are in force. Or the address of `http` is taken. " +
				"Or the settings are for another node",
			"Mend the line that the message names, and reload regkeep"},
		{GatewayKey,
			"A gateway key's file cannot be used, or two tokens have the same key. Or callers were refused in " +
				"the last minute for a key that has left its file",
			"Mend the file, and give the callers a key that is in it. For Nomad on a node made by setup, run " +
				"`regkeep setup node -apply -restart`"},
		{GatewayClosed,
			"A gateway cannot bind its address, and tries again each second. Or the agent's xDS port does not " +
				"answer",
			"Find who has the address with `ss -lp`, and free it, or change `gateway` and restart. For xDS, do " +
				"what the message says"},
		{GatewayFull, "The gateway reached a limit", "Find the program that holds the connections with `ss -p`"},
		{Proxy,
			"A proxy has no stream through the gateway that outlives a rotation, so it gets no updates or will " +
				"get none",
			"Start it through the gateway"},
		{Fleet, "regkeep cannot write the node's summary, which `regkeep fleet` reads", "Run `regkeep doctor`"},

		{TokenFile,
			"A token's file is missing, or holds no token",
			"Look at the file with `ls -l`, and check the program that writes it"},
		{TokenInvalid,
			"Consul does not know the new token",
			"Put a SecretID of this cluster in the file. If the token is from Vault, check which Consul `vault " +
				"read consul/config/access` names"},
		{TokenUnverified,
			"The new token is not confirmed yet",
			"Wait 30 s. If it lasts, the message has the cause, such as a blocked endpoint or stopped replication"},
		{TokenDead, "Consul no longer knows the current token", "Run `regkeep rotate -name NAME`"},
		{TokenExpiring, "A supplied token is about to expire", "Supply another, and run `regkeep rotate`"},
		{TokenCutOff,
			"A token was revoked while entries were still on it",
			"Find them in `regkeep status`, and have their owners register them again"},
		{TokenRevived,
			"A revoked token works again, as after a snapshot was restored",
			"Run `consul acl token delete -id ACCESSOR`"},
		{MintLost,
			"Vault gave up on Consul while it made a token, which may leave one that never expires. It shows for " +
				"an hour",
			"Find the token that the message describes in `consul acl token list`, and delete it"},
		{TokenRetiring,
			"A named token was removed from the settings, but is still in use",
			"Run `regkeep evict -accessor ACCESSOR -to NAME`"},
		{TokenShared,
			"Two named tokens have been given the same Consul token",
			"Give each a source of its own, and reload regkeep"},
		{TokenSink,
			"A sink or slot cannot be written",
			"Check its directory with `ls -ld`, and run `regkeep doctor`"},
		{OnRotate, "The `on_rotate` command fails", "Run it yourself, as the daemon's user"},
		{AgentSlot, "A slot cannot be set, or was removed from the settings", "Run `regkeep doctor`"},
		{Vault,
			"A call to Vault fails, the login is ending, or a file that the next login needs cannot be read",
			"Run `vault status`, and then `regkeep doctor`"},
		{ConsulLogin,
			"A login or logout at Consul fails, also if the servers cannot fetch the issuer's keys. Or the JWT file " +
				"cannot be read",
			"Run `regkeep doctor`"},
		{ServiceTokens,
			"A block of tokens for services has over 1,000 services, or over 20 with problems",
			"Make the missing Vault roles with `regkeep init vault-roles -config FILE`"},
	}
}
