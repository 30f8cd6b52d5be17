//go:build systemd

package systemd

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

var mainJobDuration = flag.Duration("main-job", 5*time.Minute, "how long TestMainJob rotates")

const mainJobLease = 10 * time.Second

func TestMainJob(t *testing.T) {
	t.Parallel()
	n := startNode(t, nodeOptions{ttl: mainJobLease, maxTTL: mainJobLease, gateway: true})
	processes := n.run("systemctl show -p MainPID regkeep.service consul.service nomad.service")
	var rounds, mostTokens int
	var slowest time.Duration
	start := time.Now()
	for time.Since(start) < *mainJobDuration {
		rounds++
		changed := time.Now()
		n.changeHealth(rounds%2 == 0, allServices)
		slowest = max(slowest, time.Since(changed))
		n.comeAndGo(rounds)
		cluster.Eventually(t, "there is no orphan", n.catalogHasAgentsIDs)
		cluster.Holds(t, 3*time.Second, "the node is in service", func() error {
			mostTokens = max(mostTokens, len(n.vaultTokens()))
			return n.Agent.CheckIs("serfHealth", "passing")
		})
	}
	t.Logf("Consul %s: %d changes of health, the slowest in the catalog after %s, at most %d tokens alive for %d names",
		n.Version, rounds, slowest.Round(100*time.Millisecond), mostTokens, len(tokenNames))

	if now := n.run("systemctl show -p MainPID regkeep.service consul.service nomad.service"); now != processes {
		t.Errorf("something was restarted: the processes were %q, and are %q", processes, now)
	}
	n.waitWell()
	n.wantNoLeakedToken(time.Since(start))
}

// comeAndGo adds a service, and removes one that has been through a rotation.
// Now and then it does the same with a job.
func (n *node) comeAndGo(round int) {
	n.t.Helper()
	const lifeInRounds = 3
	name := func(round int) string { return fmt.Sprint("payments-", round) }
	waitGone := func(service string) {
		cluster.Eventually(n.t, service+" has left the catalog", func() error { return n.statusesAre(service) })
	}
	n.registerAsTeam(name(round))
	if round > lifeInRounds {
		n.Agent.Deregister(name(round - lifeInRounds))
		waitGone(name(round - lifeInRounds))
	}
	switch round % (2 * lifeInRounds) {
	case 1:
		n.nomad.RunJob(job("visitor"))
		n.changeHealth(n.healthy.Load(), []string{"visitor"})
	case 1 + lifeInRounds:
		n.nomad.StopJob("visitor")
		waitGone("visitor")
	}
}

func (n *node) catalogHasAgentsIDs() error {
	var services, checks cluster.JSON
	n.Agent.Get("/v1/agent/services", &services)
	n.Agent.Get("/v1/agent/checks", &checks)
	checks["serfHealth"] = nil
	have, want := slices.Sorted(maps.Keys(n.Agent.Catalog().Checks)), slices.Sorted(maps.Keys(checks))
	if !slices.Equal(have, want) {
		return fmt.Errorf("the catalog has the checks %q, and the agent %q", have, want)
	}
	return n.Agent.ServicesAre(slices.Collect(maps.Keys(services))...)
}

// vaultTokens returns the accessors of the Consul tokens that Vault has made.
func (n *node) vaultTokens() (accessors []string) {
	var all []struct{ AccessorID, Description string }
	n.Server().Get("/v1/acl/tokens", &all)
	for _, token := range all {
		if strings.HasPrefix(token.Description, "Vault ") {
			accessors = append(accessors, token.AccessorID)
		}
	}
	return accessors
}

func (n *node) wantNoLeakedToken(elapsed time.Duration) {
	n.t.Helper()
	cluster.Eventually(n.t, "regkeep holds every token that Vault has made", func() error {
		made, status := n.vaultTokens(), n.try("regkeep status -json").Stdout
		for _, accessor := range made {
			if !strings.Contains(status, accessor) {
				return fmt.Errorf("it does not know of %s", accessor)
			}
		}
		return nil
	})

	var history struct{ Events []struct{ Action string } }
	if err := json.Unmarshal([]byte(n.run("regkeep log -json")), &history); err != nil {
		n.t.Fatal(err)
	}
	counts := map[string]int{}
	for _, event := range history.Events {
		counts[event.Action]++
	}
	n.t.Logf("the history: %v", counts)
	if least := int(elapsed / mainJobLease); counts["rotate"] < least*len(tokenNames) || counts["move"] < least {
		n.t.Errorf("want at least %d rotations of each token, and as many moves", least)
	}

	// A token that Vault has lost track of would stay for good.
	n.powerOff()
	cluster.Eventually(n.t, "the last leases have ended, and their tokens with them", func() error {
		if left := n.vaultTokens(); len(left) > 0 {
			return fmt.Errorf("%v are alive", left)
		}
		return nil
	})
}
