package integration

import (
	"flag"
	"fmt"
	"log"
	"slices"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestMain(m *testing.M) {
	// The tests mostly wait. So many keep two cores busy; more would only make each one slower.
	// A -parallel on the command line is parsed later, and wins.
	if err := flag.Set("test.parallel", "12"); err != nil {
		log.Fatal(err)
	}
	defer cluster.RemoveBuilds()
	m.Run()
}

// startEarly is t.Parallel for a test that waits for about a minute. It begins at once, without a place
// among the parallel tests. Those begin in no order, and a long one that came last would keep the run waiting.
func startEarly(t *testing.T, test func(*testing.T)) {
	t.Helper()
	begun, ended := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		t.Run("early", func(t *testing.T) {
			close(begun)
			test(t)
		})
	}()
	select {
	case <-begun:
		t.Parallel()
		<-ended
	case <-ended: // -run or -skip has left it out
	}
}

// aWhile is how long a test watches for something that must not happen. It is
// well over the time that regkeep takes to act when it should.
const aWhile = 5 * time.Second

type object = cluster.JSON

// node is a cluster whose client agent has a token file for each of regkeep's tokens.
type node struct {
	*cluster.Cluster
	t *testing.T

	policy      string
	token       cluster.Token // the one in tokenFile
	tokenFile   string
	cleanupFile string
}

func startNode(t *testing.T, opts cluster.Options, policy func(node string) string) *node {
	t.Helper()
	c := cluster.Start(t, opts)
	n := &node{Cluster: c, t: t, policy: policy(c.Agent.Node), tokenFile: c.Path("token")}
	n.cleanupFile = c.WriteFile("cleanup-token", c.Mint(cluster.CleanupPolicy(c.Agent.Node)).Secret+"\n")
	n.replaceToken()
	return n
}

func newNode(t *testing.T) *node {
	t.Helper()
	return startNode(t, cluster.Options{}, cluster.RegistrationPolicy)
}

// newOrphanNode returns a node whose Consul agent cannot see the catalog's
// services, so that only regkeep can remove one that a test plants there.
func newOrphanNode(t *testing.T, servers int) *node {
	t.Helper()
	return startNode(t, cluster.Options{Servers: servers, AgentPolicy: cluster.BlindCleanupPolicy}, cluster.RegistrationPolicy)
}

func (n *node) flags(extra ...string) []string {
	return slices.Concat([]string{"-token-file", n.tokenFile, "-cleanup-token-file", n.cleanupFile}, extra)
}

func (n *node) startDaemon(extra ...string) *cluster.Daemon {
	n.t.Helper()
	return n.Agent.StartDaemon(n.flags(extra...)...)
}

func (n *node) setToken(token cluster.Token) {
	n.t.Helper()
	n.token = token
	n.WriteFile(n.tokenFile, token.Secret+"\n")
}

// replaceToken puts a new token in the token file. The old one stays alive.
func (n *node) replaceToken() (old cluster.Token) {
	n.t.Helper()
	old = n.token
	n.setToken(n.Mint(n.policy))
	return old
}

// rotate replaces the token, waits for the entries to move and revokes the old token.
func (n *node) rotate() {
	n.t.Helper()
	old := n.replaceToken()
	n.Agent.WaitAllOn(n.token)
	n.Revoke(old)
}

// strand registers passing services under somebody else's token, and revokes it.
func (n *node) strand(ids ...string) cluster.Token {
	n.t.Helper()
	foreign := n.Mint(n.policy)
	n.Agent.RegisterPassing(foreign, ids...)
	n.Revoke(foreign)
	return foreign
}

func (n *node) plantOrphan(id string) {
	n.t.Helper()
	n.Agent.WriteCatalog("Service", object{"ID": id, "Service": "web"})
}

// none returns nil if there are no requests.
func none(requests []cluster.Request) error {
	if len(requests) > 0 {
		return fmt.Errorf("regkeep sent %v", requests)
	}
	return nil
}
