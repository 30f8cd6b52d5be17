//go:build systemd

package systemd

import (
	"cmp"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// Paths in the container.
const (
	settingsFile    = "/etc/regkeep/regkeep.hcl"
	tokensFile      = "/etc/consul.d/tokens.json"
	consulDropIn    = "/etc/systemd/system/consul.service.d/regkeep.conf"
	currentPackage  = "/srv/regkeep.deb"
	releasedPackage = "/srv/regkeep-released.deb"
)

// tokenNames has the node's tokens. Each has a Vault role of the same name.
var tokenNames = []string{"cleanup", "node", "web", "payments", "registration"}

type nodeOptions struct {
	// ttl and maxTTL are those of every lease. Both are an hour if they are not set.
	ttl, maxTTL time.Duration
	// released sets the node up with the latest release's package, and with what that prints.
	released bool
	// gateway puts Nomad behind the gateway and its socket unit. Otherwise regkeep restarts Nomad for each token.
	gateway bool
	// consulUnit has lines that override those in the [Service] section of Consul's unit.
	consulUnit string
}

// node is the machine client-1, with its servers. It has no static Consul token.
type node struct {
	*cluster.Cluster
	*container
	t     *testing.T
	opts  nodeOptions
	vault *cluster.Vault
	nomad *cluster.Nomad

	gatewayAddr, gatewayKey string
	// Every service's check asks backend, which answers as healthy says.
	backend string
	healthy atomic.Bool
}

// bootNode returns a machine on which nothing is installed.
func bootNode(t *testing.T, opts nodeOptions) *node {
	t.Helper()
	c := cluster.Start(t, cluster.Options{})
	c.AutoEncrypt()
	programs := c.ServerPrograms()
	n := &node{Cluster: c, t: t, opts: opts, vault: c.StartVault()}
	n.container = newContainer(t, c.Sandbox, map[string]string{
		"/usr/bin/consul": programs["consul"], "/usr/bin/nomad": programs["nomad"],
		currentPackage: os.Getenv("REGKEEP_DEB"), releasedPackage: os.Getenv("RELEASED_DEB"),
	})
	n.startBackend()
	n.boot()
	return n
}

// startNode returns a node that was set up by hand, and serves allServices.
func startNode(t *testing.T, opts nodeOptions) *node {
	t.Helper()
	n := bootNode(t, opts)
	n.installConsul()
	n.installRegkeep()
	n.run("systemctl daemon-reload; systemctl enable --now regkeep.service consul.service")
	// On a new node, a slot that not every Consul has is set only after the agent's start.
	n.waitUntil("grep -q " + n.configuredSlot() + " " + tokensFile)
	n.installNomad(cluster.NomadOptions{ConsulAddr: n.gatewayAddr, ConsulToken: n.gatewayKey})
	n.addServices()
	n.waitServed(allServices...)
	return n
}

func (n *node) readSource(path string) string {
	n.t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		n.t.Fatal(err)
	}
	return string(content)
}

func (n *node) installConsul() {
	n.t.Helper()
	n.run("useradd --system consul; install -d -o consul -g consul /opt/consul /etc/consul.d")
	n.write("/etc/consul.d/base.json", n.Agent.HandOver("/opt/consul"))
	caFile := regexp.MustCompile(`ca_file = "(.*)"`).FindStringSubmatch(n.Agent.Config)[1]
	n.write("/etc/consul.d/ca.pem", n.ReadFile(caFile))
	n.write("/etc/consul.d/tls.hcl", strings.Replace(n.Agent.Config, caFile, "/etc/consul.d/ca.pem", 1))
	n.write("/usr/lib/systemd/system/consul.service", n.readSource("testdata/consul.service"))
	n.write("/etc/systemd/system/consul.service.d/local.conf", "[Service]\n"+n.opts.consulUnit)
}

// configuredSlot is the slot that serves the services in Consul's configuration.
func (n *node) configuredSlot() string {
	if n.Version.AtLeast("1.15") {
		return "config_file_service_registration"
	}
	return "default"
}

// defaultSlotWriter returns the setting that lets web's token in the slot default, if that is needed.
// The release does not know it.
func (n *node) defaultSlotWriter() string {
	if n.configuredSlot() != "default" || os.Getenv("REGKEEP_DEB") == os.Getenv("RELEASED_DEB") {
		return ""
	}
	return "default_slot_writer = \"web\"\n"
}

const settingsTemplate = `
consul_addr          = %q
vault_addr           = %q
vault_role_id_file   = "/etc/regkeep/role-id"
vault_secret_id_file = "/etc/regkeep/secret-id"
agent_tokens_file    = "/etc/consul.d/tokens.json"
vault_creds          = "consul/creds/registration"
adopt                = ["_nomad-*"]

token "cleanup" { vault_creds = "consul/creds/cleanup" }

token "node" {
  vault_creds = "consul/creds/node"
  agent_slots = ["agent"]
}

token "web" {
  vault_creds = "consul/creds/web"
  agent_slots = [%q]
}

token "payments" {
  vault_creds      = "consul/creds/payments"
  adopt_services   = ["payments*"]
  token_sink       = "/run/regkeep/payments"
  token_sink_group = "payments"
}
`

func (n *node) installRegkeep() {
	n.t.Helper()
	deb := currentPackage
	settings := fmt.Sprintf(settingsTemplate, n.Agent.URL, n.vault.URL, n.configuredSlot())
	if n.opts.released {
		deb = releasedPackage
	} else {
		settings += n.defaultSlotWriter()
	}
	if n.opts.released || os.Getenv("REGKEEP_DEB") == os.Getenv("RELEASED_DEB") {
		settings += "consul_data_dir = \"/opt/consul\"\n" // The release does not ask the agent for it.
	}
	n.run("useradd --system --user-group payments; dpkg -i " + deb)
	n.write(settingsFile, settings+n.setUpNomadsToken())
	n.addRoles()
	bin := ""
	if n.opts.released {
		bin = " -bin /usr/bin/regkeep" // The release prints another path.
	}
	n.run(`
regkeep init systemd-tokens | install -D -m 644 /dev/stdin /etc/systemd/system/regkeep.service.d/tokens.conf
regkeep init systemd-consul` + bin + ` | install -D -m 644 /dev/stdin ` + consulDropIn)
}

// setUpNomadsToken returns the settings that go with what it has done. Restarting Nomad for each
// token is the release's recipe, which has to go on working.
func (n *node) setUpNomadsToken() (settings string) {
	n.t.Helper()
	if !n.opts.gateway {
		n.write("/etc/polkit-1/rules.d/50-regkeep.rules", n.readSource("testdata/restart-nomad/polkit.rules"))
		n.write("/etc/systemd/system/nomad.service.d/regkeep.conf", n.readSource("testdata/restart-nomad/nomad.conf"))
		return n.readSource("testdata/restart-nomad/settings.hcl")
	}
	n.gatewayAddr, n.gatewayKey = n.ClaimHost()+":18502", n.Secret("the gateway key", cluster.UUID())
	n.writeSecret("/etc/regkeep/gateway-key", n.gatewayKey)
	n.run("regkeep init systemd-socket -gateway " + n.gatewayAddr + " >/etc/systemd/system/regkeep.socket")
	n.run("systemctl daemon-reload; systemctl enable --now regkeep.socket")
	return fmt.Sprintf("gateway = %q\ngateway_key_file = \"/etc/regkeep/gateway-key\"\n", n.gatewayAddr)
}

func (n *node) writeSecret(path, secret string) {
	n.t.Helper()
	n.run(fmt.Sprintf("install -o consul -m 600 /dev/stdin %s <<<%s", path, secret))
}

// addRoles gives each token the policy that regkeep prints for it.
func (n *node) addRoles() {
	n.t.Helper()
	for _, name := range tokenNames {
		n.addRole(name)
	}
	policy := n.run("regkeep init policy-vault -config " + settingsFile)
	roleID, secretID := n.vault.NewAppRoleWith(policy, time.Hour, 24*time.Hour)
	n.writeSecret("/etc/regkeep/role-id", roleID)
	n.writeSecret("/etc/regkeep/secret-id", secretID)
}

func (n *node) addRole(name string) {
	n.t.Helper()
	what := "policy-token -name " + name
	switch name {
	case "cleanup":
		what = "policy-cleanup -config " + settingsFile
	case "registration":
		what = "policy-registration"
	case "web":
		what += " -service web"
	}
	rules := n.run("regkeep init " + what + " -node " + n.Agent.Node)
	n.vault.AddRole(name, rules, cmp.Or(n.opts.ttl, time.Hour), cmp.Or(n.opts.maxTTL, time.Hour))
}

func (n *node) installNomad(opts cluster.NomadOptions) {
	n.t.Helper()
	var config string
	n.nomad, config = n.DescribeNomad(opts, "/opt/nomad")
	n.write("/etc/nomad.d/nomad.hcl", config)
	n.write("/usr/lib/systemd/system/nomad.service", n.readSource("testdata/nomad.service"))
	n.run("systemctl daemon-reload; systemctl enable --now nomad.service")
	n.nomad.WaitReady()
}
