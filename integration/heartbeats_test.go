package integration

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// agentCheckIs returns nil if the agent has the check with that status.
func (n *node) agentCheckIs(id, status string) error {
	var checks map[string]struct{ Status string }
	err := n.Agent.Do(http.MethodGet, "/v1/agent/checks", nil, &checks)
	if err == nil && checks[id].Status != status {
		return fmt.Errorf("the agent has check %s as %q, want %s", id, checks[id].Status, status)
	}
	return err
}

func TestLapseOfALockedOutOwnersCheckIsNotPublished(t *testing.T) {
	t.Parallel()
	// With a short cache, the agent soon refuses the revoked token as the servers do.
	n := startNode(t, cluster.Options{Config: map[string]string{"client-1": `acl { token_ttl = "1s" }`}}, cluster.RegistrationPolicy)
	identity, id := n.MintForService("own", 10*time.Minute), "_nomad-task-"+cluster.UUID()+"-app-own-"
	n.Agent.Register(identity, object{"ID": id, "Name": "own", "Checks": []object{
		{"CheckID": "script", "TTL": "6s", "Status": "passing"}, {"CheckID": "follows", "AliasService": "backend"},
	}, "Port": 80, "Address": n.ClaimHost(), "Connect": object{"SidecarService": object{"Checks": []object{
		{"CheckID": "listening", "TCP": n.Agent.Host + ":18500", "Interval": "1s"}, {"CheckID": "aliasing", "AliasService": id},
	}}}})
	n.Agent.RegisterPassing(n.token, "backend")
	heartbeat := func(token cluster.Token) error {
		return n.Agent.As(token.Secret).Do(http.MethodPut, "/v1/agent/check/pass/script", nil, nil)
	}
	d := n.startDaemon("-adopt", "_nomad-*")

	t.Log("the cause is named before it strikes")
	d.WaitStatus("the expiry is reported", func(s cluster.Status) bool {
		return heartbeat(identity) == nil && hasProblem(s, "heartbeat", "MaxTokenTTL")
	})
	n.doctor(n.flags("-adopt", "_nomad-*")...).want(t, "problem", "heartbeat", "MaxTokenTTL")
	if err := heartbeat(identity); err != nil {
		t.Fatal(err)
	}
	n.Agent.WaitCheck("script", "passing")
	n.Agent.WaitCheck("aliasing", "passing")

	t.Log("the other check is followed, and the lapse is not")
	n.Revoke(identity)
	n.Agent.SetCheck("backend-ttl", "warning")
	n.Agent.WaitCheck("follows", "warning")
	cluster.Eventually(t, "the TTL has lapsed", func() error { return n.agentCheckIs("script", "critical") })
	d.WaitStatus("the check is reported", func(s cluster.Status) bool { return s.Code == 3 && strings.Contains(s.Entry(id).Detail, "heartbeats") })
	cluster.Holds(t, 3*time.Second, "the service stays in service", func() error {
		if n.Agent.CheckIs("aliasing", "critical") == nil {
			return errors.New("its sidecar has published the lapse")
		}
		return errors.Join(n.Agent.CheckIs("script", "passing"), n.Agent.StoredOn(identity, "check/script"))
	})

	t.Log("a heartbeat under another token ends it")
	cluster.Eventually(t, "the check has moved", func() error { return errors.Join(heartbeat(n.token), n.Agent.AllOn(n.token)) })
	d.WaitStatus("all is well", func(s cluster.Status) bool { return heartbeat(n.token) == nil && s.Code == 0 })

	t.Log("when Nomad's heartbeats stop on a live token, that is published and reported")
	n.Agent.WaitCheck("script", "critical")
	d.WaitStatus("the silence is reported", func(s cluster.Status) bool { return hasProblem(s, "heartbeat", "have stopped") })
}
