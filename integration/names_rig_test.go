package integration

import (
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// namedNode is a node whose tokens all come from Vault, with exactly the policies that
// regkeep prints for its configuration file.
type namedNode struct {
	*cluster.Cluster
	t      testing.TB
	vault  *cluster.Vault
	config string
	// flat has the settings outside the blocks, but for those of Vault.
	flat   string
	blocks []namedBlock
	// extraPolicies are more Vault policies of the login.
	extraPolicies []string
}

// namedBlock is a token block, and its role in Vault.
type namedBlock struct {
	name, keys  string
	ttl         time.Duration
	policyFlags []string
}

func newNamedNode(t testing.TB) *namedNode {
	t.Helper()
	c := cluster.Start(t, cluster.Options{})
	return &namedNode{Cluster: c, t: t, vault: c.StartVault(), config: c.Path("regkeep.hcl")}
}

// add adds a token whose leases last ttl and cannot be extended.
func (n *namedNode) add(name string, ttl time.Duration, keys string, policyFlags ...string) {
	n.blocks = append(n.blocks, namedBlock{name, keys, ttl, policyFlags})
}

// addTeam adds a token for the services whose names begin with its own, with a sink.
func (n *namedNode) addTeam(name string, ttl time.Duration, keys string) {
	n.add(name, ttl, fmt.Sprintf("adopt_services = [%q]\ntoken_sink = %q\n%s", name+"-*", n.Path(name+".sink"), keys))
}

// configuredSlot is the one that serves the services in Consul's own configuration.
func (n *namedNode) configuredSlot() string {
	if n.Version.AtLeast("1.15") {
		return "config_file_service_registration"
	}
	return "default"
}

// addAgentTokens adds the cleanup token, the agent's own, and one for the service "static".
func (n *namedNode) addAgentTokens(ttl time.Duration) {
	n.add("cleanup", ttl, "")
	n.add("node", ttl, `agent_slots = ["agent"]`)
	if n.configuredSlot() == "default" {
		n.flat += "default_slot_writer = \"configured\"\n"
	}
	n.add("configured", ttl, fmt.Sprintf("agent_slots = [%q]", n.configuredSlot()), "-service", "static")
}

const staticService = `
service {
  name  = "static"
  check = { id = "static-ttl", name = "static", ttl = "1h", status = "passing" }
}
`

func (n *namedNode) tokensFile() string { return filepath.Join(n.Agent.ConfigDir(), "tokens.json") }

func (n *namedNode) useTokensFile() {
	n.flat += fmt.Sprintf("agent_tokens_file = %q\n", n.tokensFile())
}

func (n *namedNode) remove(name string) {
	n.blocks = slices.DeleteFunc(n.blocks, func(b namedBlock) bool { return b.name == name })
}

func (n *namedNode) writeConfig() {
	text := n.flat + fmt.Sprintf("vault_addr = %q\nvault_role_id_file = %q\nvault_secret_id_file = %q\n", n.vault.URL, n.Path("role-id"), n.Path("secret-id"))
	for _, b := range n.blocks {
		text += fmt.Sprintf("token %q {\nvault_creds = %q\n%s\n}\n", b.name, "consul/creds/"+b.name, b.keys)
	}
	n.WriteFile(n.config, text)
}

// provision writes the settings, and gives Vault a role for each token and a login for all.
func (n *namedNode) provision(loginTTL time.Duration) {
	n.t.Helper()
	n.writeConfig()
	for _, b := range n.blocks {
		what, flags := "policy-token", append([]string{"-name", b.name}, b.policyFlags...)
		if b.name == "cleanup" {
			what, flags = "policy-cleanup", nil
		}
		n.vault.AddRole(b.name, n.Init(what, append(flags, "-config", n.config, "-node", n.Agent.Node)...), b.ttl, b.ttl)
	}
	roleID, secretID := n.vault.NewAppRoleWith(n.Init("policy-vault", "-config", n.config), loginTTL, max(loginTTL, time.Hour), n.extraPolicies...)
	n.WriteFile("role-id", roleID)
	n.WriteFile("secret-id", secretID)
}

func (n *namedNode) start(flags ...string) *cluster.Daemon {
	n.t.Helper()
	n.provision(time.Hour)
	return n.Agent.StartDaemon(append([]string{"-config", n.config}, flags...)...)
}

func (n *namedNode) reload(d *cluster.Daemon) {
	n.writeConfig()
	d.Signal(syscall.SIGHUP)
}

// dropStaticToken waits until the slots are set, and revokes the token that the agent started with.
func (n *namedNode) dropStaticToken(d *cluster.Daemon) {
	n.t.Helper()
	d.WaitStatus("the slots are set", func(s cluster.Status) bool { return len(s.Slots) == 2 })
	n.Revoke(n.Agent.Token)
	n.Agent.Token = cluster.Token{}
}

// sink waits until a team's sink has its current token.
func (n *namedNode) sink(d *cluster.Daemon, name string) (token cluster.Token) {
	n.t.Helper()
	d.WaitStatus("the sink of "+name+" is current", func(s cluster.Status) bool {
		token = n.ReadToken(n.Path(name + ".sink"))
		return token.Secret != "" && token.Fingerprint() == s.Current(name).Fingerprint
	})
	return token
}

// register registers a passing service that is named like its ID.
func (n *namedNode) register(token cluster.Token, id string) {
	n.t.Helper()
	n.Agent.Register(token, withCheck(id, id))
	n.Agent.WaitCheck(cluster.CheckID(id), "passing")
}

// waitOn waits until a service and its check are on a token.
func (n *namedNode) waitOn(id string, token cluster.Token) {
	n.t.Helper()
	n.Agent.WaitStoredOn(token, "service/"+id, "check/"+cluster.CheckID(id))
}

// flap fails a service's check and passes it again, and returns the longest that the catalog took to follow.
func (n *namedNode) flap(id string) (slowest time.Duration) {
	n.t.Helper()
	for _, status := range []string{"critical", "passing"} {
		n.Agent.SetCheck(cluster.CheckID(id), status)
		start := time.Now()
		n.Agent.WaitCheck(cluster.CheckID(id), status)
		slowest = max(slowest, time.Since(start))
	}
	return slowest
}

func (n *namedNode) reloadAgent(config string) {
	n.t.Helper()
	n.Agent.Config = config
	n.Agent.Reload()
}

// reloadAndSync reloads with new node meta, and waits for that in the catalog. That takes a full
// sync, which each new token in the slot "agent" starts, and that token must be alive.
func (n *namedNode) reloadAndSync(config string) {
	n.t.Helper()
	mark := cluster.UUID()
	n.reloadAgent(config + fmt.Sprintf("node_meta { reload = %q }\n", mark))
	cluster.Eventually(n.t, "the agent has written its node", func() error {
		var catalog struct {
			Node struct{ Meta map[string]string }
		}
		n.Server().Get("/v1/catalog/node/"+n.Agent.Node, &catalog)
		if catalog.Node.Meta["reload"] != mark {
			return fmt.Errorf("its meta is %v", catalog.Node.Meta)
		}
		return nil
	})
}

// roleOf asks Consul which Vault role made a token. It is "" for one that is dead.
func (n *namedNode) roleOf(token cluster.Token) string {
	var self struct{ Description string }
	if n.Server().As(token.Secret).Do(http.MethodGet, "/v1/acl/token/self", nil, &self) != nil {
		return ""
	}
	rest, _ := strings.CutPrefix(self.Description, "Vault ") // as in "Vault ROLE approle 123"
	role, _, _ := strings.Cut(rest, " ")
	return role
}

// waitSettled waits until nothing is wrong, and Consul has at most two tokens of each name.
func (n *namedNode) waitSettled(d *cluster.Daemon) {
	n.t.Helper()
	d.WaitHealthy()
	cluster.Eventually(n.t, "at most two tokens of each name are alive", func() error {
		var all []struct{ Description string }
		n.Server().Get("/v1/acl/tokens", &all)
		for _, b := range n.blocks {
			alive := 0
			for _, token := range all {
				if strings.HasPrefix(token.Description, "Vault "+b.name+" ") {
					alive++
				}
			}
			if alive < 1 || alive > 2 {
				return fmt.Errorf("%s has %d", b.name, alive)
			}
		}
		return nil
	})
}

// vaultLogins counts the living Vault tokens but for the root token.
func (n *namedNode) vaultLogins() int {
	var answer struct{ Data struct{ Keys []string } }
	n.vault.Get("/v1/auth/token/accessors?list=true", &answer)
	return len(answer.Data.Keys) - 1
}

// doctor runs beside the daemon.
func (n *namedNode) doctor(d *cluster.Daemon, flags ...string) diagnosis {
	n.t.Helper()
	return diagnose(n.t, n.Cluster, append([]string{"-state-dir", d.StateDir, "-config", n.config, "-consul-data-dir", n.Agent.DataDir}, flags...))
}
