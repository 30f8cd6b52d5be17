package integration

import (
	"errors"
	"net/http"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// The promise is itself a bound in time, so this test has to state one.
func TestPromise2DeadTTLCheckIsNotKeptAlive(t *testing.T) {
	t.Parallel()
	const ttl, allowed = 8 * time.Second, 2 * time.Second
	for _, restart := range []bool{false, true} {
		t.Run(map[bool]string{false: "moving all along", true: "across a restart"}[restart], func(t *testing.T) {
			t.Parallel()
			n := startNode(t, cluster.Options{}, cluster.NodeChecksPolicy)
			d := n.startDaemon()
			agent := n.Agent.As(n.token.Secret)
			registered := time.Now()
			for _, id := range []string{"dead", "silent", "live"} {
				n.Agent.Register(n.token, object{"ID": id, "Name": "web", "Check": object{"CheckID": id, "TTL": ttl.String(), "Status": "passing"}})
			}
			agent.Put("/v1/agent/check/register", object{"ID": "dead-node", "Name": "disk", "TTL": ttl.String(), "Status": "passing"})
			// "silent" never sends a heartbeat, so the agent has no record of its expiry.
			n.Agent.SetCheck("dead", "passing")
			n.Agent.SetCheck("dead-node", "passing")
			lastBeat := time.Now()

			moves := 0
			cluster.Eventually(t, "the dead checks are critical", func() error {
				n.Agent.SetCheck("live", "passing")
				if elapsed := time.Since(lastBeat); !restart || moves == 0 && elapsed > ttl/2 {
					n.replaceToken()
					n.Agent.WaitAllOn(n.token)
					moves++
					if restart {
						d.Kill()
						d.Start()
					}
				}
				var checks map[string]struct{ Status string }
				if err := n.Agent.Do(http.MethodGet, "/v1/agent/checks", nil, &checks); err != nil {
					return err
				}
				if checks["live"].Status != "passing" {
					t.Fatal("the live check is not passing")
				}
				for _, id := range []string{"dead", "silent", "dead-node"} {
					if checks[id].Status != "critical" {
						return errors.New(id + " is not")
					}
				}
				return nil
			})

			fails := d.Consul.Requests("/v1/agent/check/fail/")
			if len(fails) != 3 {
				t.Fatalf("after %d moves regkeep sent %v, want one for each dead check", moves, fails)
			}
			for _, fail := range fails {
				late := fail.Time.Sub(lastBeat.Add(ttl))
				t.Logf("%s came %v after the expiry, through %d moves", fail.Path, late.Round(time.Millisecond), moves)
				if fail.Time.Before(registered.Add(ttl)) || late > allowed {
					t.Errorf("%s is not within %v after the true expiry", fail.Path, allowed)
				}
			}
			n.Agent.WaitCheck("dead", "critical")
		})
	}
}

// Consul restarts the timer when the owner registers again, and so must regkeep.
func TestOwnersRegistrationEndsTheWatchdogsDeadline(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	d := n.startDaemon()
	register := func() {
		n.Agent.Register(n.token, object{"ID": "web-1", "Name": "web", "Check": object{"CheckID": "beat", "TTL": "6s", "Status": "passing"}})
	}
	register()
	n.replaceToken()
	n.Agent.WaitAllOn(n.token)
	d.WaitPass()

	cluster.Holds(t, 8*time.Second, "the check is left alone", func() error {
		register()
		return none(d.Consul.Requests("/v1/agent/check/fail/"))
	})
}
