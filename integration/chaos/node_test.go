//go:build soak

package chaos

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"regkeep/integration/cluster"
	"regkeep/integration/envoy"
)

const (
	lease       = 10 * time.Second
	fleetPrefix = "regkeep/fleet"
)

// node is a Consul client agent with its regkeep and its owners.
//
// The first has Nomad, the default graces, no static token, a JWT for Vault and a Consul login.
// The second has a short grace and an AppRole, and begins with older versions of both programs.
type node struct {
	*cluster.Agent
	daemon  *cluster.Daemon
	vault   *cluster.Proxy
	roles   map[string]string // Vault role to its Consul rules
	metrics string
	address string // of the services; Consul may probe a sidecar there
	gateway string
	owners  []*owner
	doomed  doomed
	twin    *twin

	serviceRoles map[string]bool // the Vault roles of single services

	leasesRevoked time.Time // when a fault last did that

	// awaitsSync is set from a restart of the agents until the run has seen their first sync. A restore may take
	// the sign of that back, and only their next full sync, minutes later, would write it again.
	awaitsSync bool

	xdsGateway string
	envoy      *envoy.Proxy // nil until the upgrade is over

	settings, sink, teamSink, keyFile string // files

	// guest is the token in guestFile, which the run revokes and replaces.
	guest     cluster.Token
	guestFile string
	// reloading keeps owners out of a reload, in which Consul itself loses their writes.
	reloading sync.RWMutex
	kills     []time.Time
	damaged   bool // its state, in this round
	audited   int  // how many of the daemon's writes
	wrong     wrongRows
}

// agentPolicy hides the catalog's services from the second agent, so that its own
// full sync cannot do regkeep's work there.
func agentPolicy(node string) string {
	if node == "client-2" {
		return cluster.BlindCleanupPolicy(node)
	}
	return cluster.AgentPolicy(node)
}

func (w *world) isFirst(n *node) bool { return n.Agent == w.Agent }

func (w *world) startNode(agent *cluster.Agent, flags []string) *node {
	file := func(name string) string { return w.Path(agent.Node, name) }
	n := &node{
		Agent: agent, vault: w.StartProxy(w.vault.URL), metrics: w.ClaimHost() + ":18900", gateway: w.ClaimHost() + ":18502", address: w.ClaimHost(),
		settings: file("regkeep.hcl"), sink: file("sink"), teamSink: file("team-sink"), guest: w.Mint(cluster.RegistrationPolicy(agent.Node)),
		keyFile: w.WriteFile(file("key"), w.Secret("a gateway key", cluster.UUID())),
	}
	n.xdsGateway, n.serviceRoles = w.ClaimHost()+":18503", map[string]bool{}
	n.guestFile = w.WriteFile(file("guest"), n.guest.Secret)
	w.WriteFile(n.settings, w.flatSettings(n)+w.laterSettings(n, lease))
	policy := func(what string, flags ...string) string {
		return w.Init(what, append(flags, "-config", n.settings, "-node", n.Node)...)
	}
	n.roles = map[string]string{n.Node + "-registration": cluster.RegistrationPolicy(n.Node), n.Node + "-cleanup": policy("policy-cleanup")}
	n.daemon = agent.NewDaemon(append(flags, "-config", n.settings)...)
	if w.isFirst(n) {
		n.roles[n.Node+"-node"] = policy("policy-token", "-name", "node")
		w.trustMachine(policy("policy-token", "-name", "team"))
		w.setLifetimes(n, lease)
	} else {
		n.roles[n.Node+"-team"] = policy("policy-token", "-name", "team")
		w.setLifetimes(n, lease)
		roleID, secretID := w.vault.NewAppRoleWith(w.Init("policy-vault", "-config", n.settings), 24*time.Hour, 24*time.Hour, "regkeep-"+n.soloBlock())
		w.WriteFile("role-id", roleID)
		w.WriteFile("secret-id", secretID)
		w.WriteFile(n.settings, w.flatSettings(n))
		n.daemon.Binary = w.ReleasedRegkeep()
	}
	n.daemon.Start()
	n.daemon.WaitReady()
	if w.isFirst(n) {
		n.daemon.WaitStatus("the agent has a token of regkeep's", func(s cluster.Status) bool { return len(s.Slots) == 1 })
		w.Revoke(agent.Token)
		agent.Token = cluster.Token{}
	}
	return n
}

// flatSettings are those that the latest release knows, but for the first node's login.
func (w *world) flatSettings(n *node) string {
	settings := fmt.Sprintf(`
vault_addr          = %q
vault_creds         = "consul/creds/%[2]s-registration"
cleanup_vault_creds = "consul/creds/%[2]s-cleanup"
token_sink          = %[3]q
overlap             = "1s"
adopt               = ["guest-*", "_nomad-*"]
http                = %[4]q
log_level           = "debug"
`, n.vault.URL, n.Node, n.sink, n.metrics)
	if !w.isFirst(n) {
		return settings + `
vault_role_id_file   = "role-id"
vault_secret_id_file = "secret-id"
grace                = "2s"
`
	}
	return settings + fmt.Sprintf(`
vault_auth       = "jwt"
vault_auth_role  = "regkeep"
vault_jwt_file   = "jwt"
nomad_addr       = %q
nomad_token_file = "nomad-token"
`, w.jobs.proxy.URL)
}

func (n *node) soloBlock() string { return n.Node + "-solo" }

// laterSettings turn on all that has come since.
func (w *world) laterSettings(n *node, lifetime time.Duration) string {
	team, agent := fmt.Sprintf(`vault_creds = "consul/creds/%s-team"`, n.Node), ""
	if w.isFirst(n) {
		team = fmt.Sprintf("consul_login_method = \"machines\"\nconsul_bearer_token_file = \"jwt\"\nrotate_every = %q", lifetime)
		agent = fmt.Sprintf(`
agent_tokens_file = %q
token "node" {
  vault_creds = "consul/creds/%s-node"
  agent_slots = ["agent"]
}
token %q {
  vault_creds      = "consul/creds/%[2]s-extended-{service}"
  adopt_services   = [%[4]q]
  extend_workloads = true
}`, filepath.Join(n.ConfigDir(), "tokens.json"), n.Node, workloadBlock, workloadService)
	}
	return fmt.Sprintf(`
gateway          = %q
gateway_grpc     = %q
gateway_key_file = %q
fleet_prefix     = %q
fleet_ttl        = "10s"
token "team" {
  %s
  adopt_services = ["team-*"]
  token_sink     = %q
}
token %q {
  vault_creds    = "consul/creds/%s-svc-{service}"
  adopt_services = ["solo-*"]
}
%s
`, n.gateway, n.xdsGateway, n.keyFile, fleetPrefix, team, n.teamSink, n.soloBlock(), n.Node, agent)
}

// trustMachine has Consul and Vault take the machine's JWT. Consul gives it the rules.
func (w *world) trustMachine(rules string) {
	issuer, identity := w.StartIssuer(), cluster.Machine()
	identity.Expires = time.Now().Add(*duration + 50*time.Minute)
	w.WriteFile("jwt", issuer.Sign(identity))
	w.Server().Put("/v1/acl/role", object{"Name": "team", "Policies": []object{{"Name": w.CreatePolicy(rules)}}})
	w.Server().Put("/v1/acl/auth-method", object{"Name": "machines", "Type": "kubernetes", "Config": object{
		"Host": issuer.KubernetesURL, "CACert": w.ReadFile(issuer.KubernetesCA), "ServiceAccountJWT": issuer.Sign(identity),
	}})
	w.Server().Put("/v1/acl/binding-rule", object{"AuthMethod": "machines", "BindType": "role", "BindName": "team"})
	w.vault.Put("/v1/sys/auth/jwt", object{"type": "jwt"})
	w.vault.Put("/v1/auth/jwt/config", object{"jwks_url": issuer.KeysURL})
}

// setLifetimes makes a node's roles in Vault, or changes how long their tokens live.
func (w *world) setLifetimes(n *node, lifetime time.Duration) {
	for role, rules := range n.roles {
		w.vault.AddRole(role, rules, lifetime, lifetime)
	}
	w.setServiceLifetimes(n, n.soloBlock(), "svc", soloServices[:], lifetime)
	if w.isFirst(n) {
		w.setServiceLifetimes(n, workloadBlock, "extended", []string{workloadService}, lifetime)
		w.vault.Put("/v1/sys/policies/acl/machine", object{"policy": w.Init("policy-vault", "-config", n.settings)})
		w.vault.Put("/v1/auth/jwt/role/regkeep", object{
			"role_type": "jwt", "user_claim": "sub", "bound_audiences": "regkeep",
			"token_policies": []string{"machine", "regkeep-" + n.soloBlock(), "regkeep-" + workloadBlock},
			"token_ttl":      (3 * lifetime).String(), "token_max_ttl": (9 * lifetime).String(),
		})
	}
}

// setServiceLifetimes does the same for a block that has a role for each service.
func (w *world) setServiceLifetimes(n *node, block, kind string, services []string, lifetime time.Duration) {
	flags := []string{"-config", n.settings, "-name", block}
	for _, service := range services {
		// The printed commands leave a role that exists as it is.
		name := fmt.Sprint(n.Node, "-", kind, "-", service)
		w.vault.Put("/v1/consul/roles/"+name, object{"service_identities": service, "ttl": lifetime.String(), "max_ttl": lifetime.String()})
		n.serviceRoles[name] = true
		flags = append(flags, "-service", service)
	}
	script := w.Init("vault-roles", flags...)
	env := []string{"VAULT_ADDR=" + w.vault.URL, "VAULT_TOKEN=" + w.vault.Credential(), "PATH=" + filepath.Dir(w.ServerPrograms()["vault"])}
	if result := w.StartBinary("/bin/sh", env, w.WriteFile("roles.sh", script)).Result(); result.Code != 0 {
		w.t.Fatalf("%s\n%s", script, result)
	}
}

// allRoles has those of the services too.
func (n *node) allRoles() []string {
	return slices.Concat(slices.Sorted(maps.Keys(n.roles)), slices.Sorted(maps.Keys(n.serviceRoles)))
}

// writes returns what the daemon has sent to Consul of its own accord, and not for a caller of its gateway.
func (n *node) writes() []cluster.Request {
	return slices.DeleteFunc(n.daemon.Consul.Writes(), func(r cluster.Request) bool { return r.Query.Has(ownerMark) })
}

// consulTokens returns every token that the daemon has presented to Consul.
func (n *node) consulTokens() map[string]bool {
	tokens := map[string]bool{}
	for _, request := range n.daemon.Consul.Requests("") {
		tokens[request.Header.Get("X-Consul-Token")] = true
	}
	return tokens
}
