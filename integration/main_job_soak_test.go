//go:build soak

package integration

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

var mainJobDuration = flag.Duration("main-job", 5*time.Minute, "how long TestSoakMainJob rotates; it goes on for up to two minutes in all until the dead service is reaped")

const (
	mainJobLease = 10 * time.Second
	// Consul looks for services to reap every 30 s, so it takes up to 90 s.
	mainJobReapWithin = 2 * time.Minute
	// mainJobRest is the pause between two changes of health.
	mainJobRest = 3 * time.Second
)

// mainJobFigures is what a run has measured.
type mainJobFigures struct {
	rounds, deregistrations, mostTokens int
	reapedAfter                         time.Duration
	slowestChange                       map[string]time.Duration // by check
}

func TestSoakMainJob(t *testing.T) {
	m := startMixedNode(t)
	figures := mainJobFigures{slowestChange: map[string]time.Duration{}}
	start := time.Now()
	defer func() {
		t.Logf("%s: %d changes of health, %d deregistrations, at most %d of Vault's tokens alive, the dead service reaped after %s (0 is never)",
			time.Since(start).Round(time.Second), figures.rounds, figures.deregistrations, figures.mostTokens, figures.reapedAfter.Round(time.Second))
		t.Logf("the longest that a change took to reach the catalog: %v", figures.slowestChange)
	}()

	for time.Since(start) < *mainJobDuration || figures.reapedAfter == 0 && time.Since(start) < mainJobReapWithin {
		figures.rounds++
		m.changeHealth(figures.rounds%2 == 0, figures.slowestChange)
		figures.deregistrations += m.comeAndGo(figures.rounds)
		cluster.Eventually(t, "there is no orphan", m.catalogHasAgentsIDs)
		cluster.Holds(t, mainJobRest, "the bystander is passing", func() error {
			figures.mostTokens = max(figures.mostTokens, len(m.vaultTokens()))
			if figures.reapedAfter == 0 && m.Agent.Catalog().Services["dead"] == nil {
				figures.reapedAfter = time.Since(m.deadSince)
			}
			return m.Agent.CheckIs("bystander", "passing")
		})
	}

	if figures.reapedAfter < time.Minute {
		t.Errorf("the dead service was reaped after %s (0 is never), want after its minute", figures.reapedAfter)
	}
	m.wantOnlyRemoteAliasReported()
	m.wantUpstreamVisible()
	m.wantNoLeakedToken(time.Since(start))
}

// changeHealth changes what every check sees, and waits until the catalog has followed each.
func (m *mixedNode) changeHealth(healthy bool, slowest map[string]time.Duration) {
	m.setHealth(healthy)
	changed, waiting := time.Now(), m.followedChecks()
	cluster.Eventually(m.t, "no check is frozen", func() error {
		checks := m.Agent.Catalog().Checks
		for name, id := range waiting {
			if checks[id]["Status"] == statusWord(healthy) {
				slowest[name] = max(slowest[name], time.Since(changed).Round(100*time.Millisecond))
				delete(waiting, name)
			}
		}
		if len(waiting) > 0 {
			return fmt.Errorf("%v are not %s in the catalog", slices.Sorted(maps.Keys(waiting)), statusWord(healthy))
		}
		return nil
	})
}

// comeAndGo adds a service, and removes one that has been through a rotation.
// Now and then it does the same with a job. It returns how many it removed.
func (m *mixedNode) comeAndGo(round int) (removed int) {
	const lifeInRounds = 3
	name := func(round int) string { return fmt.Sprint("visitor-", round) }
	m.register(object{"Name": name(round), "Check": object{"TTL": "1h", "Status": "passing"}})
	if round > lifeInRounds {
		m.owner.Put("/v1/agent/service/deregister/"+name(round-lifeInRounds), nil)
		waitPassingInstances(m.t, m.Cluster, name(round-lifeInRounds), 0)
		removed++
	}
	switch round % (2 * lifeInRounds) {
	case 1:
		m.nomad.RunJob(cluster.ServiceJob("visiting-job"))
		waitPassingInstances(m.t, m.Cluster, "visiting-job", 1)
	case 1 + lifeInRounds:
		m.nomad.StopJob("visiting-job")
		waitPassingInstances(m.t, m.Cluster, "visiting-job", 0)
		removed++
	}
	return removed
}

func (m *mixedNode) catalogHasAgentsIDs() error {
	var services, checks object
	m.Agent.Get("/v1/agent/services", &services)
	m.Agent.Get("/v1/agent/checks", &checks)
	checks["serfHealth"] = nil
	if have, want := slices.Sorted(maps.Keys(m.Agent.Catalog().Checks)), slices.Sorted(maps.Keys(checks)); !slices.Equal(have, want) {
		return fmt.Errorf("the catalog has the checks %q, and the agent %q", have, want)
	}
	return m.Agent.ServicesAre(slices.Collect(maps.Keys(services))...)
}

func (m *mixedNode) wantOnlyRemoteAliasReported() {
	m.daemon.WaitStatus("the remote alias is stranded, and nothing else is wrong", func(s cluster.Status) bool {
		reported := false
		for _, entry := range s.Entries {
			if strings.HasPrefix(entry.ID, "remote") && entry.State == "stranded" {
				reported = true
			} else if entry.State == "stranded" || entry.State == "drift" {
				return false
			}
		}
		return reported && s.Ready && s.Code == 3 && len(s.Orphans) == 0
	})
	stored := m.Agent.Stored()
	if stored["check/remote-alias"].Token.Secret != m.lasting.Secret || stored["service/remote"].Token.Secret == m.lasting.Secret {
		m.t.Error("want the remote alias check on its first token, and its service moved")
	}
}

// wantUpstreamVisible reads as the sidecar does, with the token that it is on.
func (m *mixedNode) wantUpstreamVisible() {
	cluster.Eventually(m.t, "the sidecar's token sees its upstream", func() error {
		var instances []object
		token := m.Agent.Stored()["service/front-sidecar-proxy"].Token
		err := m.Server().As(token.Secret).Do(http.MethodGet, "/v1/health/service/db", nil, &instances)
		if err == nil && len(instances) != 1 {
			err = fmt.Errorf("it sees %d instances", len(instances))
		}
		return err
	})
}

// vaultTokens returns the accessors of the Consul tokens that Vault has made.
func (m *mixedNode) vaultTokens() (accessors []string) {
	var all []struct{ AccessorID, Description string }
	m.Server().Get("/v1/acl/tokens", &all)
	for _, token := range all {
		if strings.HasPrefix(token.Description, "Vault ") {
			accessors = append(accessors, token.AccessorID)
		}
	}
	return accessors
}

// A leaked lease soon expires by itself, so the requests for leases are counted too.
func (m *mixedNode) wantNoLeakedToken(elapsed time.Duration) {
	d := m.daemon
	d.WaitStatus("regkeep holds every token that Vault has made", func(s cluster.Status) bool {
		accessors := m.vaultTokens()
		for _, accessor := range accessors {
			var token cluster.Token
			err := m.Server().Do(http.MethodGet, "/v1/acl/token/"+accessor, nil, &token)
			if err != nil || !slices.ContainsFunc(s.Tokens, func(held cluster.TokenStatus) bool { return held.Fingerprint == token.Fingerprint() }) {
				return false
			}
		}
		return len(accessors) > 0
	})
	cluster.Eventually(m.t, "every lease that was asked for is in the history", func() error {
		if asked, minted := len(m.vaultProxy.Requests("/v1/consul/creds/")), len(d.Events("mint")); asked != minted {
			return fmt.Errorf("%d were asked for, and it has %d", asked, minted)
		}
		return nil
	})
	counts := map[string]int{}
	for _, action := range []string{"mint", "rotate", "revoke", "drop", "move", "move-failed", "repair", "delete"} {
		counts[action] = len(d.Events(action))
	}
	m.t.Logf("the history, for both token roles: %v", counts)
	if least := int(elapsed / mainJobLease); counts["rotate"] < least || counts["move"] < least {
		m.t.Errorf("want at least %d rotations and moves", least)
	}

	d.Stop()
	cluster.Eventually(m.t, "the last leases have ended, and their tokens with them", func() error {
		if len(m.vaultTokens()) > 0 {
			return errors.New("some are alive")
		}
		return nil
	})
}
