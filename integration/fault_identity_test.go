package integration

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

// startIdentityService registers the service "own" under a token of its own.
func (n *node) startIdentityService(nomad *cluster.Nomad) {
	n.t.Helper()
	if nomad.HasIdentities() {
		nomad.TrustIdentities()
		nomad.RunJob(cluster.WithIdentity(cluster.ServiceJob("own")))
		return
	}
	n.t.Logf("Nomad %s has no workload identities: a token for one service stands in", nomad.Version)
	nomad.Stop() // It would remove a service of this form that it does not know.
	n.Agent.Register(n.Mint(`service "own" { policy = "write" }`), object{
		"ID": "_nomad-task-" + cluster.UUID() + "-app-own-", "Name": "own", "Check": object{"TTL": "1h"},
	})
}

// tokensOf returns the tokens of the service with that name and of its one check.
func (n *node) tokensOf(name string) (tokens [2]cluster.Token, err error) {
	for key, file := range n.Agent.Stored() {
		service, _ := file.Content["Service"].(object)
		check, _ := file.Content["Check"].(object)
		if service["Service"] == name && strings.HasPrefix(key, "service/_nomad-") {
			tokens[0] = file.Token
		} else if check["ServiceName"] == name {
			tokens[1] = file.Token
		}
	}
	if tokens[0].Secret == "" || tokens[1].Secret == "" {
		err = fmt.Errorf("%s and its check are not both stored with a token", name)
	}
	return tokens, err
}

func (n *node) isOn(name string, token cluster.Token) error {
	tokens, err := n.tokensOf(name)
	if err == nil && (tokens[0].Secret != token.Secret || tokens[1].Secret != token.Secret) {
		return fmt.Errorf("%s is on %s and its check on %s, want %s", name, tokens[0].Fingerprint(), tokens[1].Fingerprint(), token.Fingerprint())
	}
	return err
}

func TestWorkloadIdentityStaysOnItsTokenWhileThatLives(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	nomad := n.StartNomad(cluster.NomadOptions{ConsulToken: n.token.Secret})
	nomad.RunJob(cluster.ServiceJob("shared"))
	cluster.Eventually(t, "the plain service is on Nomad's token", func() error { return n.isOn("shared", n.token) })
	n.startIdentityService(nomad)
	var identity cluster.Token
	cluster.Eventually(t, "the other service is on its own token", func() error {
		tokens, err := n.tokensOf("own")
		identity = tokens[0]
		return errors.Join(err, n.isOn("own", identity))
	})
	if identity.Secret == n.token.Secret {
		t.Fatal("the service was registered with Nomad's token")
	}
	n.startDaemon("-adopt", "_nomad-*")

	n.replaceToken()

	cluster.Eventually(t, "the plain service has moved", func() error { return n.isOn("shared", n.token) })
	cluster.Holds(t, aWhile, "the other has not", func() error { return n.isOn("own", identity) })
}
