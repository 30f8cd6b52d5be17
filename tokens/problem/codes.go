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
			"What the message says; `systemctl status consul`"},
		{ConsulServers,
			"The servers give no usable answer, or have no leader. Or, in a secondary datacenter, ACL " +
				"replication has stopped",
			"`consul operator raft list-peers -stale`. For replication, `consul members -wan`, and give the " +
				"servers a live `replication` token"},
		{Nomad, "Nomad gives no usable answer", "`nomad node status -self`"},
		{Permission,
			"A token lacks a rule, or no token may write a frozen check's row",
			"`doctor`, then print the policy again"},
		{Node,
			"The servers do not see this agent alive, or have its name under another node ID. None of its services is " +
				"served",
			"`consul members` on a server"},
		{AgentToken,
			"The agent's own token is missing, dead or lacks a rule",
			"`consul acl set-agent-token agent TOKEN`, and put it in `acl.tokens.agent` of Consul's " +
				"configuration too. If regkeep keeps that slot, mend its source and `regkeep rotate -name NAME`"},
		{Heartbeat, "Heartbeats are refused, or will be", "`nomad alloc stop ALLOC`, or give the owner a token"},
		{Fight,
			"Something keeps undoing regkeep's writes",
			"`regkeep log`; stop that writer, or `exclude` the entry"},
		{Scope, "An entry on regkeep's token is out of scope", "Add the `adopt` in the message, reload"},
		{Stalled, "No step for a minute, so status is stale", "Check the disk, `systemctl restart regkeep`"},
		{DataDir, "Consul's data directory cannot be used", "`ls -l` the path, as the daemon's user"},
		{ServicesDir, "A definition is broken or refused", "Mend the file, `doctor`"},
		{Orphan, "An entry cannot be checked or removed", "`regkeep cleanup -id ID`"},
		{MaxDeletes,
			"Too many deletes rest on absence. Is it the right Nomad, and is the services directory whole?",
			"`regkeep cleanup`. If all are dead, add `-max-deletes N -apply`. For definitions, put the files back or " +
				"raise `max_deletes`"},
		{Restore,
			"An entry lost its file in the agent's data directory, and was not restored",
			"`regkeep log`; have its owner register it again"},
		{Race, "An owner's write may be lost", "`regkeep log`; have its owner repeat it"},
		{State,
			"The state cannot be written: nothing is deleted, and a restart forgets the newest leases. Or it was " +
				"damaged and is written anew, which shows for an hour",
			"`df /var/lib/regkeep`; find what else writes there"},
		{Config,
			"The settings file was refused, and older settings are in force. Or the address of `http` is taken. " +
				"Or the settings are for another node",
			"Mend the line, reload"},
		{GatewayKey,
			"A key file is bad, or two share a key",
			"Mend the file. If you make a new key, give it to the callers"},
		{GatewayClosed,
			"A gateway cannot bind its address, and tries again each second. Or the agent's xDS port does not answer",
			"`ss -lp`; free the address, or change `gateway` and restart. For xDS, what the message says"},
		{GatewayFull, "The gateway reached a limit", "`ss -p`"},
		{Proxy,
			"A proxy has no stream through the gateway that outlives a rotation, so it gets no updates or will get none",
			"Start it through the gateway"},
		{Fleet, "The node's summary cannot be kept", "`doctor`"},

		{TokenFile, "The file is missing or malformed", "`ls -l` it; check its writer"},
		{TokenInvalid,
			"Consul does not know the new token",
			"Put this cluster's SecretID in the file. For Vault, `vault read consul/config/access`"},
		{TokenUnverified,
			"The new token is not confirmed yet",
			"Wait 30 s. If it lasts, the message has the cause, such as a blocked endpoint or stopped " +
				"replication"},
		{TokenDead, "The current token is gone", "`regkeep rotate -name NAME`"},
		{TokenExpiring, "A supplied token is about to expire", "Supply another, `regkeep rotate`"},
		{TokenCutOff,
			"Entries are on a token revoked under them",
			"`regkeep status`; have their owners register them again"},
		{TokenRevived, "A revoked token works again", "`consul acl token delete -id ACCESSOR`"},
		{MintLost,
			"Vault gave up on Consul during a mint, which may leave a token that never expires. It shows for an hour",
			"`consul acl token list`; delete the token that the message describes"},
		{TokenRetiring, "A removed name is still in use", "`regkeep evict -accessor ACCESSOR -to NAME`"},
		{TokenShared, "Two names have one token", "Give each a source, reload"},
		{TokenSink, "A sink or slot cannot be written", "`ls -ld` its directory, `doctor`"},
		{OnRotate, "The command fails", "Run it as the daemon's user"},
		{AgentSlot, "A slot cannot be set, or left the settings", "`doctor`"},
		{Vault, "A call to Vault fails, or the login is ending", "`vault status`, `doctor`"},
		{ConsulLogin,
			"A login or logout fails, also if the servers cannot fetch the issuer's keys",
			"`doctor`"},
		{ServiceTokens,
			"A block has over 1,000 service names, or over 20 with problems",
			"`regkeep init vault-roles -config FILE`"},
	}
}
