package integration

import (
	"errors"
	"os"
	"testing"

	"regkeep/integration/cluster"
)

func TestSurvivesABadTokenFile(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		name, problem string
		spoil         func(*node)
	}{
		{"empty", "token-file", func(n *node) { n.WriteFile(n.tokenFile, "\n") }},
		{"missing", "token-file", func(n *node) {
			if err := os.Remove(n.tokenFile); err != nil {
				n.t.Fatal(err)
			}
		}},
		{"unknown token", "token-invalid", func(n *node) {
			n.WriteFile(n.tokenFile, n.Secret("a token that Consul does not know", cluster.UUID()))
		}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			n.Agent.RegisterPassing(n.token, "web-1")
			d := n.startDaemon()

			tc.spoil(n)

			status := d.WaitProblem(tc.problem)
			if got := status.Current("registration").Fingerprint; got != n.token.Fingerprint() {
				t.Errorf("the current token is %q, want the last good one, %s", got, n.token.Fingerprint())
			}
			if err := errors.Join(n.Agent.AllOn(n.token), none(d.Consul.Writes())); err != nil {
				t.Error(err)
			}
			n.rotate()
			d.WaitHealthy()
		})
	}
}

func TestTokenReplacedWhileRegkeepWasDown(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	d := n.startDaemon()
	d.Stop()
	n.Revoke(n.replaceToken())
	n.Agent.SetCheck("web-1-ttl", "critical")

	d.Start()

	n.Agent.WaitAllOn(n.token)
	n.Agent.WaitCheck("web-1-ttl", "critical")
}
