//go:build soak

package chaos

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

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
	// restored has the accessors of regkeep's tokens that Consul had just after a restore.
	restored    map[string]bool
	fleetReader cluster.Token
	outside     string // the outside node's rows
	undrawn     []fault
	workloads   []*workload
	// hindrances counts the faults under way that keep regkeep from a server or from a fresh token.
	hindrances int
	// lasting has the broken promises that no later mending makes up for.
	lasting []finding

	rounds  int
	tally   map[string]int
	slowest time.Duration
	// longestOut is the longest that a service was out on a node and served on its twin, with no excuse.
	longestOut time.Duration
}

// newWorld starts everything. flags are extra ones for regkeep, by node.
func newWorld(t *testing.T, seed uint64, flags map[string][]string) *world {
	const scripts = "enable_script_checks = true\n" + xdsPort
	c := cluster.Start(t, cluster.Options{
		Servers: 3, Partitions: true, Clients: 4, AgentPolicy: agentPolicy, Pinned: []string{"client-2", "client-4"},
		Config: map[string]string{"client-1": scripts, "client-2": scripts, "client-3": scripts, "client-4": scripts},
	})
	w := &world{
		Cluster: c, t: t, random: rand.New(rand.NewPCG(seed, 0)), vault: c.StartVault(),
		health: startHealthServer(t, c), revoked: map[string]time.Time{}, restored: map[string]bool{}, tally: map[string]int{},
		fleetReader: c.Mint(c.Init("policy-fleet", "-fleet-prefix", fleetPrefix)),
	}
	t.Cleanup(w.noteSecrets)
	t.Cleanup(w.keepLogs)
	w.jobs = startJobs(w)
	w.WriteFile("nomad-token", w.jobs.Mint(cluster.NomadPolicy()))
	for i, agent := range c.Clients[:2] {
		n := w.startNode(agent, flags[agent.Node])
		n.twin = w.newTwin(c.Clients[2+i])
		w.nodes = append(w.nodes, n)
	}
	w.waitForServersAndTokens()
	for _, n := range w.nodes {
		w.addOwners(n)
	}
	w.addLaterOwners(w.nodes[0])
	w.addOutsideNode()
	return w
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
