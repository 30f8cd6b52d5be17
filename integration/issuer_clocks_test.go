package integration

import (
	"encoding/json"
	"errors"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// No test may set the machine's clock. So stored times, or the servers', move the other way.

func TestALeaseSurvivesARestartWithTheClockAnHourBehind(t *testing.T) {
	t.Parallel()
	const ttl = 10 * time.Second
	l := newLead(t, ttl, time.Hour)
	first := l.start(l.appRoleLogin(l.vault.NewAppRole(ttl, time.Hour, "web"))...)
	l.daemon.Stop()
	path := filepath.Join(l.daemon.StateDir, "leases.json")
	storedTime := regexp.MustCompile(`\d{4}-\d\d-\d\dT[^"]+`)
	l.WriteFile(path, storedTime.ReplaceAllStringFunc(l.ReadFile(path), func(text string) string {
		at, err := time.Parse(time.RFC3339Nano, text)
		if err != nil {
			t.Fatal(err)
		}
		return at.Add(time.Hour).Format(time.RFC3339Nano)
	}))

	l.daemon.Start()

	cluster.Holds(t, ttl+2*time.Second, "the token lives", func() error { return alive(l.Cluster, first) })
}

func TestALoginKeepsItsOverlapWithTheClockTwoHoursAhead(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, false)
	s.followConsulRecipe()
	agent := startRewriter(t, s.Agent.URL, func(path string, body []byte) []byte {
		var token object
		if path != loginPath && path != "/v1/acl/token/self" || json.Unmarshal(body, &token) != nil {
			return body
		}
		token["CreateTime"], token["ExpirationTime"] = time.Now().Add(-2*time.Hour), time.Now().Add(-time.Hour)
		body, _ = json.Marshal(token)
		return body
	})
	d := s.startWithService("-consul-addr", agent, "-overlap", "1m")
	first := s.sinkToken(d)

	d.Rotate()

	cluster.Holds(t, 3*time.Second, "the old token lives", func() error { return alive(s.Cluster, first) })
}

func alive(c *cluster.Cluster, token cluster.Token) error {
	if !c.Alive(token) {
		return errors.New("it is dead")
	}
	return nil
}
