//go:build soak

package chaos

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

const lease = 10 * time.Second

type object = cluster.JSON

// world is one run. Owners have goroutines of their own; all else happens on the test's.
type world struct {
	*cluster.Cluster
	t      *testing.T
	random *rand.Rand
	vault  *cluster.Vault
	nodes  []*node
	jobs   *jobs
	health *healthServer
	// revoked has the time at which the run began to revoke each foreign token.
	revoked map[string]time.Time
	undrawn []fault

	rounds  int
	tally   map[string]int
	slowest time.Duration
}

// node is a Consul client agent with its regkeep and its owners.
type node struct {
	*cluster.Agent
	daemon  *cluster.Daemon
	vault   *cluster.Proxy
	roles   map[string]string // Vault role to its Consul rules
	sink    string
	metrics string
	address string // of the services; Consul may probe a sidecar there
	owners  []*owner

	// guest is the token in guestFile, which the run revokes and replaces.
	guest     cluster.Token
	guestFile string
	// reloading keeps owners out of a reload, in which Consul itself loses their writes.
	reloading sync.RWMutex
	kills     []time.Time
	audited   int // how many of the daemon's writes
}

// newWorld starts everything. flags are extra ones for regkeep, by node.
func newWorld(t *testing.T, seed uint64, flags map[string][]string) *world {
	c := cluster.Start(t, cluster.Options{Servers: 3, Clients: 2, AgentPolicy: agentPolicy})
	w := &world{
		Cluster: c, t: t, random: rand.New(rand.NewPCG(seed, 0)), vault: c.StartVault(),
		health: startHealthServer(t, c), revoked: map[string]time.Time{}, tally: map[string]int{},
	}
	t.Cleanup(w.noteSecrets)
	t.Cleanup(w.keepLogs)
	w.jobs = startJobs(w)
	for _, agent := range c.Clients {
		w.nodes = append(w.nodes, w.startNode(agent, flags[agent.Node]))
	}
	w.waitForServersAndTokens()
	for _, n := range w.nodes {
		w.addOwners(n)
	}
	return w
}

// agentPolicy hides the catalog's services from the second agent, so that its own
// full sync cannot do regkeep's work there.
func agentPolicy(node string) string {
	if node == "client-2" {
		return cluster.BlindCleanupPolicy(node)
	}
	return cluster.AgentPolicy(node)
}

func (w *world) startNode(agent *cluster.Agent, flags []string) *node {
	registration, cleanup := agent.Node+"-registration", agent.Node+"-cleanup"
	n := &node{
		Agent: agent, vault: w.StartProxy(w.vault.URL), sink: w.Path(agent.Node, "sink"), metrics: w.ClaimHost() + ":18900",
		roles: map[string]string{registration: cluster.RegistrationPolicy(agent.Node), cleanup: cluster.CleanupPolicy(agent.Node)},
		guest: w.Mint(cluster.RegistrationPolicy(agent.Node)), address: w.ClaimHost(),
	}
	n.guestFile = w.WriteFile(agent.Node+"/guest", n.guest.Secret)
	flags = append(flags, "-vault-addr", n.vault.URL,
		"-vault-creds", w.vault.AddRole(registration, n.roles[registration], lease, lease),
		"-cleanup-vault-creds", w.vault.AddRole(cleanup, n.roles[cleanup], lease, lease),
		"-token-sink", n.sink, "-overlap", "1s", "-adopt", "guest-*", "-adopt", "_nomad-*",
		"-http", n.metrics, "-log-level", "debug")
	if agent == w.Agent {
		flags = append(flags, "-vault-token-file", w.WriteFile("vault-token", w.vault.NewToken(24*time.Hour, registration, cleanup)),
			"-nomad-addr", w.jobs.proxy.URL, "-nomad-token-file", w.WriteFile("nomad-token", w.jobs.Mint(cluster.NomadPolicy())))
	} else {
		roleID, secretID := w.vault.NewAppRole(24*time.Hour, 24*time.Hour, registration, cleanup)
		flags = append(flags, "-vault-role-id-file", w.WriteFile("role-id", roleID), "-vault-secret-id-file", w.WriteFile("secret-id", secretID))
	}
	n.daemon = agent.StartDaemon(flags...)
	return n
}

func (w *world) logf(format string, args ...any) {
	w.t.Helper()
	w.t.Logf("%s %s", clock(time.Now()), fmt.Sprintf(format, args...))
}

func clock(t time.Time) string { return t.Format("15:04:05.000") }

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

// consulTokens returns every token that the daemon has presented to Consul.
func (n *node) consulTokens() map[string]bool {
	tokens := map[string]bool{}
	for _, request := range n.daemon.Consul.Requests("") {
		tokens[request.Header.Get("X-Consul-Token")] = true
	}
	return tokens
}

// noteSecrets tells the harness, which searches all of regkeep's output when the
// test ends, of the tokens that it did not mint itself.
func (w *world) noteSecrets() {
	for _, n := range w.nodes {
		for token := range n.consulTokens() {
			w.Secret("a Consul token that regkeep used", token)
		}
		for _, request := range n.vault.Requests("") {
			w.Secret("a Vault token that regkeep used", request.Header.Get("X-Vault-Token"))
		}
	}
}

// keepLogs saves a failed run's logs and requests, which `go test -artifacts` keeps.
func (w *world) keepLogs() {
	if !w.t.Failed() {
		return
	}
	save := func(name, content string) {
		if err := os.WriteFile(filepath.Join(w.t.ArtifactDir(), name), []byte(content), 0o600); err != nil {
			w.t.Error(err)
		}
	}
	for _, pattern := range []string{"*.log", "*.stderr"} {
		paths, _ := filepath.Glob(w.Path(pattern)) // The patterns are well formed.
		for _, path := range paths {
			if content := w.ReadFile(path); content != "" {
				save(filepath.Base(path), content)
			}
		}
	}
	for _, n := range w.nodes {
		var lines strings.Builder
		for _, request := range n.daemon.Consul.Requests("") {
			fmt.Fprintln(&lines, describe(request))
		}
		save(n.Node+".requests", lines.String())
	}
}

func tokenOf(request cluster.Request) cluster.Token {
	return cluster.Token{Secret: request.Header.Get("X-Consul-Token")}
}

func describe(request cluster.Request) string {
	return fmt.Sprintf("%s regkeep, as %s: %s", clock(request.Time), tokenOf(request).Fingerprint(), strings.TrimSpace(request.String()))
}
